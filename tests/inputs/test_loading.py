"""What loading a job file warns of."""

import rankup


def test_a_no_break_space_between_words_is_a_warning(tmp_path):
    path = tmp_path / "job.yaml"
    path.write_text("image: x\ncommand: python t.py\xa0--lr 3\nsetup: echo '10\xa0GB'\n")
    [note] = rankup.load(path).notes
    assert (note.line, note.severity) == (2, "warning")
    assert note.message.startswith("`command` holds a no-break space")
