// What every page shares: install commands, tables on a phone, and the box that filters a page.

// The site learns its own address only in the browser.
function pointCommandAtSite(box) {
  const file = box.querySelector("a[href^='downloads/']").href;
  const command = box.querySelector("pre");
  const [extra] = command.textContent.match(/\[\w+\]/);
  command.textContent = `pip install "opferry${extra} @ ${file}"`;
  box.querySelector(".download-first").remove();
}

// On a phone, site.css shows each row of such a table as a card, and each cell under its heading.
function labelCells(table) {
  const headings = [...(table.tHead?.rows[0].cells ?? [])].map((cell) => cell.textContent.trim());
  if (headings.length < (table.matches(".look-up") ? 5 : 3)) return;
  table.classList.add("stacked");
  for (const row of table.tBodies[0].rows) {
    [...row.cells].forEach((cell, column) => (cell.dataset.label = headings[column]));
  }
}

// Output in which several lines are padded with spaces is a table, which must not wrap.
function markColumns(output) {
  const padded = output.textContent.split("\n").filter((line) => /[^\s.] {2,}\S/.test(line));
  output.classList.toggle("columns", padded.length > 1);
}

// Calls show(text) as the reader types. The text is kept in the history entry, so it survives Back
// and Reload. It is not put in the address, where a traceback would be too long, and not private.
function connectFilter(box, show) {
  box.value = history.state?.query ?? new URLSearchParams(location.search).get("find") ?? "";
  show(box.value.trim());
  box.addEventListener("input", () => {
    show(box.value.trim());
    history.replaceState({ query: box.value }, "");
  });
}

// Calls start(box) if the page has a box. The site's search loads the same scripts without one.
function onFilterPage(start) {
  document.addEventListener("DOMContentLoaded", () => {
    document.querySelectorAll(".row-filter").forEach(start);
  });
}

// Shows only these rows of the page's tables, or all of them while nothing is typed.
function showRows(text, rows, isAnswered = rows.length > 0) {
  const shown = new Set(rows);
  for (const table of document.querySelectorAll("table.look-up")) {
    const all = [...table.tBodies[0].rows];
    all.forEach((row) => (row.hidden = Boolean(text) && !shown.has(row)));
    (table.closest("section section") ?? table).hidden = all.every((row) => row.hidden);
  }
  document.querySelectorAll("table.overview").forEach((table) => (table.hidden = Boolean(text)));
  document.querySelector(".no-match").classList.toggle("shown", Boolean(text) && !isAnswered);
}

document.addEventListener("DOMContentLoaded", () => {
  document.querySelectorAll(".install").forEach(pointCommandAtSite);
  document.querySelectorAll("article table.table").forEach(labelCells);
  document.querySelectorAll(".sphx-glr-script-out pre").forEach(markColumns);
});
