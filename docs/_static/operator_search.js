// Find an operator in the coverage tables by any name that people know it by.

const PREFIXES = /^((torch|ops|aten|prims|nn|functional|f|tensor|x)(\.|::))*\.?/;
const REGISTERED = /\b(?:(?:aten|prims)(?:\.|::)\w+|\w+::\w+)/;
// How many parts of a row's name say where the operator lives, and not which it is.
const NAMESPACES = { linalg: 1, fft: 1, special: 1, masked: 1, signal: 2, utils: 2, torchvision: 2,
  torch_scatter: 1, torch_cluster: 1 };
// So that linalg.inv, linalg_inv, LayerNorm, layer_norm and the in-place add_ all find their rows.
const squash = (name) => name.replace(/[^a-z0-9]/g, "");
const partsOf = (name) => name.toLowerCase().replace(PREFIXES, "").split(/\.|::/);

// "linalg.pinv.hermitian" answers to that and to "linalg.pinv". Its short name is "pinv".
function keysOf(name) {
  const parts = partsOf(name);
  const end = (NAMESPACES[parts[0]] ?? 0) + 1;
  const forms = [parts, parts.slice(0, end), [parts[0], parts[end - 1]].slice(0, end)];
  return {
    full: forms.map((form) => squash(form.join(""))),
    short: parts[0] === "masked" ? "" : squash(parts[end - 1] ?? ""),
  };
}

// Returns a function from a query to the rows of that very operator, and to rows with similar names.
function operatorFinder(root) {
  const operators = [...root.querySelectorAll("table.look-up tbody tr")].map((row) => {
    const name = row.cells[0].textContent.trim();
    const aliases = Object.entries(OPERATOR_ALIASES)
      .filter(([operator]) => `${name}.`.startsWith(`${operator}.`))
      .flatMap(([, names]) => names);
    const keys = [name, ...aliases].map(keysOf);
    const full = keys.flatMap((key) => key.full);
    return { row, full, short: keys.map((key) => key.short), isLayer: name.startsWith("nn.") };
  });
  return (text) => {
    // The name in an error message, without its overload, or else the name in a call.
    const name = text.match(REGISTERED)?.[0] ?? text.replace(/\(.*/s, "");
    const asked = squash(partsOf(name).join(""));
    const isBare = /^\w+$/.test(name);
    // F.unfold and torch.unfold are two operators.
    const isLayer = /\b(nn|F|functional)\./.test(name);
    const tests = [
      (each) => each.full.includes(asked) && (isBare || each.isLayer === isLayer),
      (each) => each.full.includes(asked),
      (each) => each.short.includes(asked) && (isBare || /^(ops|rnn)\./.test(name)),
    ];
    const rowsWith = (test) => (asked ? operators.filter(test).map((each) => each.row) : []);
    return {
      exact: tests.map(rowsWith).find((rows) => rows.length) ?? [],
      similar: rowsWith((each) => each.full.some((key) => key.includes(asked))),
    };
  };
}

onFilterPage((box) => {
  const find = operatorFinder(document);
  connectFilter(box, (text) => {
    const { exact, similar } = find(text);
    showRows(text, exact.length ? exact : similar, exact.length > 0);
  });
});
