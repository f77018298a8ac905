"use strict";
// Log text only ever reaches the page as text nodes.
(() => {
  const PAGE = 1000;
  const byId = (id) => document.getElementById(id);
  const [source, search, count, earlier, log] = ["source", "search", "count", "earlier", "log"].map(byId);
  const lines = JSON.parse(byId("lines").textContent).map(([node, rank, time, text, own]) => ({
    who: rank !== null ? `rank ${rank}` : node === null || node < 0 ? "launcher" : `node ${node}`,
    time,
    text,
    own,
  }));
  let limit = PAGE;

  function element(name, className, ...children) {
    const made = document.createElement(name);
    made.className = className;
    made.append(...children);
    return made;
  }

  function row(line, pattern) {
    const parts = pattern ? line.text.split(pattern) : [line.text];
    const text = parts.map((part, index) => (index % 2 ? element("mark", "", part) : part));
    const cells = [element("span", "time", line.time), element("span", "who", line.who)];
    return element("div", line.own ? "line own" : "line", ...cells, element("span", "text", ...text));
  }

  function show() {
    const literal = search.value.replace(/[.*+?^${}()|[\]\\]/g, "\\$&");
    const pattern = literal ? new RegExp(`(${literal})`, "i") : null;
    const found = lines.filter(
      (line) => (!source.value || line.who === source.value) && (!pattern || pattern.test(line.text)),
    );
    const rows = document.createDocumentFragment();
    for (const line of found.slice(-limit)) rows.append(row(line, pattern));
    log.replaceChildren(rows);
    const total = `${found.length.toLocaleString("en")} line${found.length === 1 ? "" : "s"}`;
    count.textContent = found.length > limit ? `the last ${limit.toLocaleString("en")} of ${total}` : total;
    earlier.hidden = found.length <= limit;
  }

  function restart() {
    limit = PAGE;
    show();
    log.scrollTop = log.scrollHeight;
  }

  const names = [...new Set(lines.map((line) => line.who))].sort(new Intl.Collator("en", { numeric: true }).compare);
  for (const name of names) {
    source.append(new Option(name === source.dataset.first ? `${name} (failed first)` : name, name));
  }
  source.addEventListener("change", restart);
  search.addEventListener("input", restart);
  earlier.addEventListener("click", () => {
    const below = log.scrollHeight - log.scrollTop;
    limit += PAGE;
    show();
    log.scrollTop = log.scrollHeight - below;
  });
  restart();
})();
