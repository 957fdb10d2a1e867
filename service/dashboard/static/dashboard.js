"use strict";

const REFRESH_MS = 1500;
const PATIENCE_MS = 10000;
const TYPING_MS = 250;
const FOCUSABLE = "a, button, input, select, summary";

// A sign-in link carries its token in the fragment.
function signInFromLink() {
  const form = document.getElementById("sign-in");
  if (form && location.hash.length > 1) {
    form.elements.token.value = location.hash.slice(1);
    history.replaceState(null, "", location.pathname + location.search);
    form.submit();
  }
}

// Swap in the server's latest rendering of one part of the page.
// Where the part's `data-layout` has changed, so has the rest of the page.
async function refresh(id) {
  const { search } = location;
  const response = await fetch(location.href, { signal: AbortSignal.timeout(PATIENCE_MS) }).catch(() => null);
  const text = await response?.text().catch(() => null);
  const isLost = !text || response.status >= 500;
  document.getElementById("lost").hidden = !isLost;
  if (isLost) return;
  const page = new DOMParser().parseFromString(text, "text/html");
  for (const field of page.querySelectorAll("[name=once]")) field.value = document.querySelector("[name=once]")?.value ?? field.value;
  const [old, fresh] = [document, page].map((each) => each.getElementById(id));
  if (!fresh || fresh.dataset.layout !== old.dataset.layout) {
    location.reload();
  } else if (search === location.search && !fresh.isEqualNode(old)) {
    const focused = [...old.querySelectorAll(FOCUSABLE)].indexOf(document.activeElement);
    const label = focused < 0 ? null : document.activeElement.textContent;
    const { scrollLeft, scrollTop } = old.querySelector("[data-scrolls]") ?? {};
    old.replaceWith(fresh);
    fresh.querySelector("[data-scrolls]")?.scrollTo(scrollLeft, scrollTop);
    document.title = page.title;
    const successor = fresh.querySelectorAll(FOCUSABLE)[focused];
    if (successor?.textContent === label) successor.focus({ preventScroll: true });
  }
}

async function keepFresh() {
  if (!document.hidden && document.querySelector("#live[data-active]")) await refresh("live");
  setTimeout(keepFresh, REFRESH_MS);
}

// Filters apply as they change, and live in the address.
async function applyFilters(form) {
  const chosen = new URLSearchParams([...new FormData(form)].filter(([, value]) => value));
  history.replaceState(null, "", `?${chosen}${form.getAttribute("action") ?? ""}`);
  await refresh(form.dataset.results);
}

let typing;
document.addEventListener("input", ({ target }) => {
  if (!target.form?.dataset.results) return;
  if ("reload" in target.dataset) return location.assign(`?${new URLSearchParams({ [target.name]: target.value })}`);
  clearTimeout(typing);
  typing = setTimeout(applyFilters, target.tagName === "SELECT" ? 0 : TYPING_MS, target.form);
});

// The question to ask before a form is sent. A field with `data-new` asks for a value that its list lacks.
function questionOf(form) {
  const isNew = ({ list, value }) => ![...list.options].some((option) => option.value === value);
  return form.dataset.confirm || [...form.querySelectorAll("[data-new]")].find(isNew)?.dataset.new;
}

// A form that is on its way takes no second click.
document.addEventListener("submit", (event) => {
  const form = event.target;
  const question = !form.ariaBusy && questionOf(form);
  if (form.dataset.results || form.ariaBusy || (question && !confirm(question))) event.preventDefault();
  if (form.dataset.results) applyFilters(form);
  if (!event.defaultPrevented && form.method === "post") {
    form.ariaBusy = "true";
    setTimeout(() => (form.ariaBusy = null), PATIENCE_MS);
  }
});

// Through the history, a form keeps what was typed.
document.querySelector("[data-back]")?.addEventListener("click", (event) => {
  event.preventDefault();
  history.back();
});

addEventListener("hashchange", signInFromLink);
signInFromLink();
setTimeout(keepFresh, REFRESH_MS);
