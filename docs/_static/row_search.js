// Show the rows of a table that hold every typed word, whatever its case and punctuation.

document.addEventListener("DOMContentLoaded", () => {
  const plain = (text) => text.toLowerCase().replace(/[^a-z0-9\s]/g, "");
  const rows = [...document.querySelectorAll("table.look-up tbody tr")];
  connectFilter(document.querySelector(".row-filter"), (text) => {
    const words = plain(text).split(/\s+/);
    for (const row of rows) {
      row.hidden = !words.every((word) => plain(row.textContent).includes(word));
    }
    document.querySelector(".no-match")?.classList.toggle("shown", rows.every((row) => row.hidden));
  });
});
