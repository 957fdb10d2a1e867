"use strict";

const REFRESH_MS = 1500;

// A sign-in link carries its token in the fragment.
function signInFromLink() {
  const form = document.getElementById("sign-in");
  if (form && location.hash.length > 1) {
    form.elements.token.value = location.hash.slice(1);
    history.replaceState(null, "", location.pathname + location.search);
    form.submit();
  }
}

// While a run on the page is unfinished, swap in the server's latest rendering of it.
async function keepFresh() {
  let live = document.querySelector("#live[data-active]");
  let shown = live?.outerHTML;
  while (live?.hasAttribute("data-active")) {
    await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
    const response = document.hidden ? null : await fetch(location.href).catch(() => null);
    if (!response?.ok) continue;
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    const fresh = page.getElementById("live");
    if (!fresh) return location.reload();
    if (fresh.outerHTML !== shown) {
      shown = fresh.outerHTML;
      document.title = page.title;
      live.replaceWith(fresh);
      live = fresh;
    }
  }
}

addEventListener("hashchange", signInFromLink);
signInFromLink();
keepFresh();
