// Keeps #live current by fetching the page again and changing only what differs, so that focus, scroll,
// selection and whatever the user has folded or unfolded all stay as they are.
"use strict";

const live = document.getElementById("live");
const offline = document.getElementById("offline");
const RETRY_MS = 3000;
const REST_PER_WORK = 3; // A page that is slow to build is asked for less often.

const keyOf = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;

function copyAttributes(old, fresh) {
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
}

function patch(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  copyAttributes(old, fresh);
  const spare = Map.groupBy([...old.childNodes].reverse(), keyOf);
  const pairs = [...fresh.childNodes].map((node) => [spare.get(keyOf(node))?.pop(), node]);
  for (const node of [...spare.values()].flat()) node.remove();
  let next = old.firstChild;
  for (const [kept, node] of pairs) {
    // Moving an element takes its focus away, so the white space between elements gives way to them.
    while (kept?.nodeType === Node.ELEMENT_NODE && next !== kept && next?.nodeType === Node.TEXT_NODE) {
      const text = next;
      next = next.nextSibling;
      text.remove();
    }
    if (kept && kept === next) next = next.nextSibling;
    else old.insertBefore(kept ?? node, next);
    if (kept) patch(kept, node);
  }
}

function show(page) {
  const focused = document.activeElement;
  const address = live.contains(focused) ? focused.getAttribute("href") : null;
  document.title = page.title;
  patch(live, page.getElementById("live"));
  // A row is built anew when it gains rows of its own, or is reused for another branch.
  if (address && (document.activeElement !== focused || focused.getAttribute("href") !== address)) {
    [...live.querySelectorAll("a")].find((link) => link.getAttribute("href") === address)?.focus({ preventScroll: true });
  }
}

async function refresh() {
  const response = await fetch(location.href);
  if (!response.ok) throw new Error(response.statusText);
  show(new DOMParser().parseFromString(await response.text(), "text/html"));
}

async function follow() {
  let rest = 0;
  while (Number(live.dataset.every)) {
    await new Promise((wake) => setTimeout(wake, Math.max(rest, Number(live.dataset.every))));
    if (document.hidden) continue;
    const began = performance.now();
    try {
      await refresh();
      offline.textContent = "";
      rest = (performance.now() - began) * REST_PER_WORK;
    } catch {
      offline.textContent = "Not updating: the studio gives no answer";
      rest = RETRY_MS;
    }
  }
}

follow();
