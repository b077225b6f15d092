// Put direct answers above the results of Sphinx's search, which ranks whole pages and wants every
// word on one of them, as a traceback never has.

const parsed = (html) => new DOMParser().parseFromString(html, "text/html");

function linkTo(address, text) {
  return Object.assign(document.createElement("a"), { href: address, textContent: text });
}

function apiAnswers(text) {
  const asked = `.${text.replace(/\(.*/s, "").toLowerCase()}`;
  return Object.entries(API_PAGES)
    .filter(([name]) => `.${name.toLowerCase()}`.endsWith(asked))
    .map(([name, address]) => {
      const line = document.createElement("p");
      line.append(linkTo(address, name));
      return line;
    });
}

// Each table that has some of these rows, with only those. A later table is given its heading.
function tablesOf(rows) {
  return [...new Set(rows.map((row) => row.closest("table")))].map((table) => {
    const heading = table.closest("section section")?.querySelector("h2").firstChild.textContent;
    if (heading) table.createCaption().textContent = heading;
    table.tBodies[0].replaceChildren(...rows.filter((row) => table.contains(row)));
    labelCells(table);
    return table;
  });
}

function addAnswers(sphinxResults, text) {
  const isName = text.length < 60;
  const query = `?find=${encodeURIComponent(text)}`;
  const operators = isName ? operatorFinder(parsed(COVERAGE_PAGE))(text).exact : [];
  const models = isName ? modelFinder(parsed(MODELS_PAGE), 4)(text) : [];
  const entries = findEntries(readEntries(parsed(ERRORS_PAGE)), text).slice(0, 3);
  const sources = [
    ["api", "API reference", "api.html", apiAnswers(text)],
    ["operator", "supported operators", `coverage.html${query}`, tablesOf(operators)],
    ["model", "supported models", `models.html${query}`, tablesOf(models)],
    ["error", "error index", "errors.html", entries.map((section) => copyOf(section, text))],
  ];
  for (const [kind, title, address, answers] of sources.filter((source) => source[3].length)) {
    const [block, heading] = ["div", "h2"].map((tag) => document.createElement(tag));
    block.className = `answers ${kind}-results`;
    heading.append("From the ", linkTo(address, title));
    block.append(heading, ...answers);
    sphinxResults.before(block);
  }
}

document.addEventListener("DOMContentLoaded", () => {
  const text = new URLSearchParams(location.search).get("q")?.trim();
  if (text) addAnswers(document.querySelector("body > :not(dialog) #search-results"), text);
});
