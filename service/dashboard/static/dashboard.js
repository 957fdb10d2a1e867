"use strict";

const REFRESH_MS = 1500;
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

// Swap in the server's latest rendering of one part of the page. Says whether the server gave one.
// Where the part's `data-layout` has changed, so has the rest of the page.
async function refresh(id) {
  const { search } = location;
  const response = await fetch(location.href).catch(() => null);
  if (!response?.ok) return false;
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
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
  return true;
}

async function keepFresh() {
  if (!document.hidden && document.querySelector("#live[data-active]")) await refresh("live");
  setTimeout(keepFresh, REFRESH_MS);
}

// Filters apply as they change, and live in the address.
async function applyFilters(form) {
  const chosen = new URLSearchParams([...new FormData(form)].filter(([, value]) => value));
  history.replaceState(null, "", `?${chosen}${form.getAttribute("action") ?? ""}`);
  if (!(await refresh(form.dataset.results))) location.reload();
}

let typing;
document.addEventListener("input", ({ target }) => {
  if (!target.form?.dataset.results) return;
  if ("reload" in target.dataset) return location.assign(`?${new URLSearchParams({ [target.name]: target.value })}`);
  clearTimeout(typing);
  typing = setTimeout(applyFilters, target.tagName === "SELECT" ? 0 : TYPING_MS, target.form);
});

document.addEventListener("submit", (event) => {
  const { results, confirm: question } = event.target.dataset;
  if (results || (question && !confirm(question))) event.preventDefault();
  if (results) applyFilters(event.target);
});

addEventListener("hashchange", signInFromLink);
signInFromLink();
setTimeout(keepFresh, REFRESH_MS);
