name: old
image: example.com/train:1
nodes: 2
gpus: 0
launcher: none
retries: 1
mounts: {/out: "pvc:data"}
results: /out
metrics: {loss: 'loss (\S+)'}
command:
- python
- -c
- |
  import os, time
  def wait_for_word():
      while not os.path.exists("/out/fail-" + os.environ["RANKUP_ATTEMPT"]) or os.environ["NODE_RANK"] == "0":
          time.sleep(0.2)
  print("loss", 2 - int(os.environ["RANKUP_ATTEMPT"]))
  wait_for_word()
  import no_such_module
