// Find a model in the table by its name in any spelling, by a checkpoint's name, or by other words.

// "Mask R-CNN", "maskrcnn" and "mask_r_cnn" all join to the same text.
const tokensOf = (text) => text.toLowerCase().match(/[a-z]+|[0-9]+/g) ?? [];
const endingsOf = (tokens) => tokens.map((_, start) => tokens.slice(start).join(""));

// Returns a function from a query to its rows. It reads the first `columns` cells of each.
function modelFinder(root, columns) {
  const models = [...root.querySelectorAll("table.look-up tbody tr")].map((row) => {
    const cells = [...row.cells].slice(0, columns).map((cell) => cell.textContent);
    const id = row.querySelector("a").getAttribute("href").split("#model-")[1];
    return {
      row,
      name: tokensOf(cells[0].split(" (")[0]).join(""),
      endings: [...cells, id].flatMap((text) => endingsOf(tokensOf(text))),
    };
  });
  return (text) => {
    const tokens = tokensOf(text);
    const holds = (model, part) => model.endings.some((ending) => ending.startsWith(part));
    // "openai/whisper-tiny" and "resnet50" hold a model's name among other parts.
    const runs = tokens.flatMap((_, cut) => endingsOf(tokens.slice(0, cut + 1)));
    const tests = [
      (model) => holds(model, tokens.join("")),
      (model) => tokens.every((token) => holds(model, token)),
      (model) => runs.includes(model.name),
    ];
    const found = tests.map((test) => models.filter(test)).find((each) => each.length);
    return tokens.length && found ? found.map((model) => model.row) : [];
  };
}

onFilterPage((box) => {
  const find = modelFinder(document);
  connectFilter(box, (text) => showRows(text, find(text)));
});
