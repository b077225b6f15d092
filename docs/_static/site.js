// Look-up in the error index and the coverage table.

const squeeze = (text) => text.toLowerCase().replace(/\s+/g, " ").trim();

// Whether a pasted error holds the row's message, whatever names stand in its gaps.
function isPasted(row, query) {
  const parts = squeeze(row.cells[0].textContent).split(" ... ");
  return row.closest(".messages") && parts.every((part) => query.includes(part));
}

function filterRows(query) {
  for (const table of document.querySelectorAll("table.messages, table.look-up")) {
    const rows = [...table.tBodies[0].rows];
    const words = query.replace(/^torch\./, "");
    for (const row of rows) {
      row.hidden = !squeeze(row.cells[0].textContent).includes(words) && !isPasted(row, query);
    }
    if (table.matches(".messages")) table.closest("section").hidden = rows.every((r) => r.hidden);
  }
}

// Sphinx's search wants every word on one page, which a whole traceback never has.
async function showPastedErrors(results, query) {
  const index = await fetch("errors.html").then((response) => response.text());
  const page = new DOMParser().parseFromString(index, "text/html");
  const rows = [...page.querySelectorAll("table.messages tbody tr")];
  const found = rows.filter((row) => isPasted(row, query));
  if (!found.length) return;
  const table = rows[0].closest("table");
  table.tBodies[0].replaceChildren(...found);
  results.before(table);
}

document.addEventListener("DOMContentLoaded", () => {
  const filter = document.querySelector(".row-filter");
  filter?.addEventListener("input", () => filterRows(squeeze(filter.value)));

  const results = document.querySelector("body > :not(dialog) #search-results");
  const query = squeeze(new URLSearchParams(location.search).get("q") ?? "");
  // A page opened as a file may not fetch another.
  if (results && query && location.protocol !== "file:") showPastedErrors(results, query);
});
