const dialog = document.querySelector("dialog");
const element = (id) => document.getElementById(id);

document.addEventListener("click", ({ target }) => {
  if (target.dataset.entry) {
    const { arm, what, seeds } = runs.entries[target.dataset.entry];
    const [title, matrix, reproduce] = runs.arms[arm];
    for (const [id, text] of Object.entries({ arm: title, what, seeds, matrix, reproduce })) element(id).textContent = text;
    for (const button of dialog.querySelectorAll(".copy")) button.textContent = "Copy";
    dialog.showModal();
  } else if (target.dataset.for) {
    navigator.clipboard.writeText(element(target.dataset.for).textContent).then(() => (target.textContent = "Copied"));
  }
});

// A table that is too wide for the window becomes a card for each row.
function fitTables() {
  for (const table of document.querySelectorAll("table")) {
    table.classList.remove("cards");
    table.classList.toggle("cards", table.offsetWidth > table.parentElement.clientWidth);
  }
}

function unfold() {
  const fold = element(location.hash.slice(1));
  if (fold) fold.open = true;
}

addEventListener("resize", fitTables);
addEventListener("toggle", fitTables, true);
addEventListener("hashchange", unfold);
unfold();
fitTables();
