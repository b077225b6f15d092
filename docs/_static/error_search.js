// Find the entries of the error index that a traceback, a message or a few words are about.
// An entry is a third-level section: a title, a list of messages, and an explanation.

const FILLER = new Set(
  "a an and are as at be by do does for from how i in is it me my of on the this to why with".split(" "),
);
// The share of a message's words that must stand close together in the pasted text.
const ENOUGH = 0.7;
// By an entry's class. An error that wraps another says least. One that many operators share yields
// to a message that is there in full, but not to one that is only similar. A node that enforces a
// condition fails with an ordinary error too, and only its name gives the cause.
const RANK = { wrapper: 0.25, general: 0.9, decisive: 1.3 };
const OPERATOR = /\b(?:aten|prims|torch_scatter|transformers)(?:\.|::)(\w+)/;
// The operator that an exporter complains of. A traceback may also print the rest of the graph.
const BLAMED = /(?:found for <OpOverload\(op=|Exporting the operator )'([\w.:]+)'/;
// Whatever an error says about one of this package's operators or lines, its entry is the answer.
const EXTENSION = /\btorch_scatter(?:::|[./\\])\w/;

// Numbers vary between two errors of one kind, and so do endings between two people's words.
function wordsOf(text) {
  const words = text.toLowerCase().match(/[a-z][a-z0-9]*/g) ?? [];
  return words
    .filter((word) => !FILLER.has(word))
    .map((word) => word.replace(/(?<=\w{3})(ing|ed|es|e|s|ly)$/, ""));
}

function readEntries(root) {
  const entries = [...root.querySelectorAll("section section section")].map((section) => ({
    section,
    title: wordsOf(section.querySelector("h3").textContent),
    text: wordsOf(section.textContent),
    messages: [...section.querySelectorAll(":scope > ul code")].map((code) => ({
      words: [...new Set(wordsOf(code.textContent))],
      // Any amount of text may stand for the dots between two parts.
      parts: code.textContent.split("...").map((part) => [...new Set(wordsOf(part))]),
      isWarning: code.parentElement.textContent.startsWith("Warning: "),
      operator: code.textContent.match(OPERATOR)?.[1].toLowerCase(),
    })),
  }));
  // A word that few entries have says more.
  const weights = new Map();
  for (const word of new Set(entries.flatMap((entry) => entry.text))) {
    const holders = entries.filter((entry) => entry.text.includes(word)).length;
    weights.set(word, Math.log(1 + entries.length / holders));
  }
  const weigh = (words) => words.reduce((sum, word) => sum + weights.get(word), 0);
  return { entries, weigh };
}

// The weight of the most words of a message that one stretch of the query holds. A long traceback
// has nearly every common word somewhere, so words that lie far apart do not count together.
function closeWeight(words, query, weigh) {
  const span = 2 * words.length + 8;
  let best = 0;
  query.forEach((word, start) => {
    if (!words.includes(word)) return;
    const stretch = query.slice(start, start + span);
    best = Math.max(best, weigh(words.filter((each) => stretch.includes(each))));
  });
  return best;
}

// For a pasted error: how much of one of the entry's messages it holds.
function pastedScore(entry, text, query, weigh) {
  if (EXTENSION.test(text) && EXTENSION.test(entry.section.textContent)) return 100;
  const names = (text.match(BLAMED)?.[1] ?? text).toLowerCase().match(/\w+/g) ?? [];
  const scores = entry.messages.map((message) => {
    if (message.operator && !names.includes(message.operator)) return 0;
    const held = message.parts.reduce((sum, part) => sum + closeWeight(part, query, weigh), 0);
    const share = held / weigh(message.parts.flat());
    const score = 10 * share + (message.operator ? 5 : 0) + message.words.length / 20;
    // A warning that is printed beside an error is seldom its cause.
    return share < ENOUGH ? 0 : message.isWarning ? score / 2 : score;
  });
  return Math.max(0, ...scores) * (RANK[entry.section.className] ?? 1);
}

// For typed words: the entry must have nearly all, and those in its title or messages count most.
function typedScore(entry, query) {
  const begins = (words, part) =>
    words.some((word) => word === part || (part.length > 2 && word.startsWith(part)));
  const share = (words) => query.filter((part) => begins(words, part)).length / query.length;
  if (!(share(entry.text) >= 0.75)) return 0;
  const inMessage = Math.max(0, ...entry.messages.map((message) => share(message.words)));
  return share(entry.text) + share(entry.title) + inMessage;
}

function findEntries({ entries, weigh }, text) {
  const query = wordsOf(text);
  const ranked = (score) =>
    entries
      .map((entry) => ({ section: entry.section, score: score(entry) }))
      .filter(({ score }) => score > 0)
      .sort((a, b) => b.score - a.score)
      .map(({ section }) => section);
  const pasted = ranked((entry) => pastedScore(entry, text, query, weigh));
  return pasted.length ? pasted : ranked((entry) => typedScore(entry, query));
}

function copyOf(section, text) {
  const copy = section.cloneNode(true);
  copy.removeAttribute("id");
  copy.querySelector(".headerlink").remove();
  const operator = text.match(BLAMED)?.[1] ?? text.match(/\b(?:aten|prims)(?:\.|::)\w+/)?.[0];
  for (const link of operator ? copy.querySelectorAll("a[href='coverage.html']") : []) {
    link.href = `coverage.html?find=${encodeURIComponent(operator)}`;
  }
  return copy;
}

onFilterPage((box) => {
  const index = readEntries(document.querySelector("article"));
  const groups = document.querySelectorAll("article > section > section");
  const results = document.querySelector(".error-results");
  connectFilter(box, (text) => {
    const found = findEntries(index, text);
    results.replaceChildren(...found.map((section) => copyOf(section, text)));
    groups.forEach((group) => (group.hidden = found.length > 0));
    document.querySelector(".no-match").classList.toggle("shown", Boolean(text) && !found.length);
  });
});
