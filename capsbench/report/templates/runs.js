const element = (id) => document.getElementById(id);

function about(arm) {
  const part = element("arm").content.cloneNode(true);
  part.querySelector("h3").textContent = arm.title;
  for (const kind of ["matrix", "reproduce"]) {
    part.querySelector(`.${kind} pre`).textContent = arm[kind];
    part.querySelector(`.${kind}`).hidden = !arm[kind];
  }
  return part;
}

document.addEventListener("click", ({ target }) => {
  if (target.dataset.entry) {
    const { arms, what, seeds } = runs.entries[target.dataset.entry];
    element("what").textContent = what;
    element("seeds").textContent = seeds;
    element("arms").replaceChildren(...arms.map((number) => about(runs.arms[number])));
    document.querySelector("dialog").showModal();
  } else if (target.matches(".copy")) {
    const { textContent } = target.closest("div").querySelector("pre");
    navigator.clipboard.writeText(textContent).then(() => (target.textContent = "Copied"));
  }
});

function unfold() {
  const fold = element(location.hash.slice(1));
  if (fold) fold.open = true;
}

addEventListener("hashchange", unfold);
unfold();
