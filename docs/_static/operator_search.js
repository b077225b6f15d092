// Find an operator in the coverage table by any name that people know it by.

const PREFIXES = /^((torch|ops|aten|prims|nn|functional|f|tensor|x)(\.|::))*\.?/;
// So that linalg.inv, linalg_inv, LayerNorm, layer_norm and the in-place add_ all find their rows.
const squash = (name) => name.replace(/[^a-z0-9]/g, "");
const partsOf = (name) => name.toLowerCase().replace(PREFIXES, "").split(".");

// "linalg.pinv.hermitian" answers to that, to "linalg.pinv" and to "pinv".
function keysOf(name) {
  const parts = partsOf(name);
  const namespace = { linalg: 1, fft: 1, special: 1, masked: 1, signal: 2 }[parts[0]] ?? 0;
  const forms = [parts, parts.slice(0, namespace + 1)];
  if (parts[0] !== "masked") forms.push(parts.slice(namespace, namespace + 1));
  return forms.map((form) => squash(form.join("")));
}

// The name in a call or in an error message, and then the same without its overload.
function keysAsked(text) {
  const name = text.match(/\b(?:aten|prims)(?:\.|::)[\w.]+/)?.[0] ?? text.replace(/\(.*/s, "");
  const parts = partsOf(name);
  return parts.map((_, cut) => squash(parts.slice(0, parts.length - cut).join(""))).filter(Boolean);
}

document.addEventListener("DOMContentLoaded", () => {
  const tables = [...document.querySelectorAll("table.look-up")];
  const rows = tables.flatMap((table) => [...table.tBodies[0].rows]);
  const keys = new Map();
  for (const row of rows) {
    const name = row.cells[0].textContent.trim();
    const aliases = Object.entries(OPERATOR_ALIASES)
      .filter(([operator]) => `${name}.`.startsWith(`${operator}.`))
      .flatMap(([, names]) => names);
    keys.set(row, [name, ...aliases].flatMap(keysOf));
  }
  const rowsWith = (test) => rows.filter((row) => keys.get(row).some(test));

  connectFilter(document.querySelector(".row-filter"), (text) => {
    const asked = keysAsked(text);
    const exact = asked.map((name) => rowsWith((key) => key === name)).find((each) => each.length);
    const shown = new Set(text ? (exact ?? rowsWith((key) => key.includes(asked[0]))) : rows);
    rows.forEach((row) => (row.hidden = !shown.has(row)));
    tables.forEach((table) => (table.hidden = !table.querySelector("tbody tr:not([hidden])")));
    document.querySelector(".no-match").classList.toggle("shown", Boolean(text) && !exact);
  });
});
