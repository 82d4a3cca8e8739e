// Keeps #live current by fetching the page again and changing only what differs, so that focus, scroll,
// selection and whatever the user has folded or unfolded all stay as they are. A step opens in #beside, which
// is kept current in the same way, and is named in the address's fragment so that a reload keeps it.
"use strict";

const live = document.getElementById("live");
const offline = document.getElementById("offline");
const beside = document.getElementById("beside");
const besideContent = document.getElementById("beside-content");
const besidePage = document.getElementById("beside-page");
const STEP_LINKS = '.q-row:not(.q-omitted) a[href^="step?"], a[data-beside]';
const RETRY_MS = 3000;
const PATIENCE_SECONDS = 30;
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
  live.dispatchEvent(new Event("updated"));
  // A row is built anew when it gains rows of its own, or is reused for another branch.
  if (address && (document.activeElement !== focused || focused.getAttribute("href") !== address)) {
    [...live.querySelectorAll("a")].find((link) => link.getAttribute("href") === address)?.focus({ preventScroll: true });
  }
}

// Throws an error whose message is the cause, for people.
async function load(address) {
  let response, text;
  try {
    response = await fetch(address, { signal: AbortSignal.timeout(PATIENCE_SECONDS * 1000) });
    text = await response.text();
  } catch (error) {
    const isLate = error.name === "TimeoutError";
    throw new Error(isLate ? `the studio has not answered for ${PATIENCE_SECONDS} s` : "the studio cannot be reached; it may have stopped");
  }
  const page = new DOMParser().parseFromString(text, "text/html");
  if (response.ok) return { page, url: response.url };
  if (response.status === 500) throw new Error("the studio failed; its terminal has the traceback");
  throw new Error(page.getElementById("problem")?.textContent ?? text);
}

let stepAddress = null;

async function refreshStep() {
  const address = stepAddress;
  const { page, url } = await load(address);
  if (address !== stepAddress) return;
  const fresh = page.getElementById("live");
  for (const link of fresh.querySelectorAll("a")) link.href = new URL(link.getAttribute("href"), url);
  fresh.id = besideContent.id;
  patch(besideContent, fresh);
}

function markStep() {
  for (const link of live.querySelectorAll(STEP_LINKS)) link.classList.toggle("is-beside", link.getAttribute("href") === stepAddress);
}

async function openStep(address) {
  stepAddress = besidePage.href = address;
  history.replaceState(null, "", `#${address}`);
  markStep();
  besideContent.replaceChildren();
  beside.hidden = false;
  beside.focus({ preventScroll: true });
  try {
    await refreshStep();
  } catch (error) {
    if (address === stepAddress) besideContent.textContent = `This step cannot be shown: ${error.message}`;
  }
}

function closeStep() {
  const opener = live.querySelector(".is-beside");
  stepAddress = null;
  beside.hidden = true;
  history.replaceState(null, "", location.pathname + location.search);
  markStep();
  opener?.focus({ preventScroll: true });
}

document.addEventListener("click", (event) => {
  const link = event.target.closest("a");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  if (besideContent.contains(link) ? link.pathname.endsWith("/step") : link.matches(STEP_LINKS)) {
    event.preventDefault();
    openStep(`step${link.search}`);
  }
});
document.addEventListener("keydown", (event) => event.key === "Escape" && stepAddress && closeStep());
document.getElementById("beside-close").addEventListener("click", closeStep);

async function follow() {
  let rest = 0;
  while (Number(live.dataset.every)) {
    await new Promise((wake) => setTimeout(wake, Math.max(rest, Number(live.dataset.every))));
    if (document.hidden) continue;
    const began = performance.now();
    try {
      show((await load(location.href)).page);
      if (stepAddress) {
        markStep();
        await refreshStep();
      }
      offline.textContent = "";
      rest = (performance.now() - began) * REST_PER_WORK;
    } catch (error) {
      offline.textContent = `Not updating: ${error.message}`;
      rest = RETRY_MS;
    }
  }
}

if (location.hash.startsWith("#step?")) openStep(location.hash.slice(1));
follow();
