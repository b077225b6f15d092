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

document.addEventListener("DOMContentLoaded", () => {
  document.querySelectorAll(".install").forEach(pointCommandAtSite);
  document.querySelectorAll("article table.table").forEach(labelCells);
});
