// The keys of an answer's form, and a draft of it that outlives the page and the studio.
"use strict";

(() => {
  const PREFIX = "quoral-draft:";
  const DRAFT_MS = 7 * 24 * 3600 * 1000;
  const READING_MS = 700;
  const form = document.querySelector("form.answer");
  let isTouched = false;

  // A browser may refuse storage, and the form works without it.
  function withStorage(use) {
    try {
      return use(localStorage);
    } catch {
      return null;
    }
  }

  function dropOldDrafts(storage) {
    storage.removeItem(PREFIX + document.querySelector("[data-answered]")?.dataset.answered);
    for (const key of Object.keys(storage).filter((each) => each.startsWith(PREFIX))) {
      if (Date.now() - JSON.parse(storage[key]).at > DRAFT_MS) storage.removeItem(key);
    }
  }

  function save() {
    const draft = { at: Date.now(), isJson: "isJson" in form.dataset, sent: [...new FormData(form)] };
    withStorage((storage) => storage.setItem(PREFIX + form.dataset.pause, JSON.stringify(draft)));
  }

  function restore() {
    const draft = withStorage((storage) => JSON.parse(storage.getItem(PREFIX + form.dataset.pause)));
    if (!draft) return;
    if (draft.isJson !== "isJson" in form.dataset) {
      const address = new URL(form.action);
      if (draft.isJson) address.searchParams.set("json", "1");
      else address.searchParams.delete("json");
      if (location.pathname === address.pathname) location.replace(address);
      else form.replaceWith(Object.assign(document.createElement("a"), { href: address, textContent: "Go on with your JSON" }));
      return;
    }
    for (const control of form.querySelectorAll("[name]")) {
      const values = draft.sent.filter(([name]) => name === control.name).map(([, value]) => value);
      if (control.matches("[type=radio], [type=checkbox]")) control.checked = values.includes(control.value);
      else if (values.length) control.value = values[0];
    }
  }

  // An option's key acts on the group that has the focus, or on the form's only group.
  function controlFor(key, target) {
    const controls = [...form.querySelectorAll("[aria-keyshortcuts]")];
    const groups = new Set(controls.map((each) => each.name).filter(Boolean));
    const group = target.matches("input") ? target.name : groups.size === 1 ? [...groups][0] : null;
    return controls.find((each) => each.ariaKeyShortcuts === key && (!each.name || each.name === group));
  }

  // The inbox offers the first question of its queue, but never takes away a form that someone has begun.
  function followQueue() {
    const first = document.querySelector("[data-first]")?.dataset.first;
    if (first === undefined || first === (form?.dataset.pause ?? "")) return;
    if (isTouched || document.activeElement.closest("form.filters")) {
      document.getElementById("closed")?.removeAttribute("hidden");
      return;
    }
    const address = new URL(location.href);
    address.hash = "";
    if (form) address.searchParams.set("moved", "1");
    else address.searchParams.delete("moved");
    location.replace(address);
  }

  function onKey(event) {
    const target = event.target;
    // Keys that were meant for the question that stood here must not answer this one.
    if (document.querySelector("[data-moved]") && performance.now() < READING_MS) return event.preventDefault();
    if (event.isComposing || event.altKey) return;
    if (event.key === "Enter") {
      const isSending = event.ctrlKey || event.metaKey || (target.matches("input, textarea.text, body") && !event.shiftKey);
      if (!isSending || !(form.contains(target) || target === document.body)) return;
      event.preventDefault();
      // A key that is held down must not answer the next question too.
      if (!event.repeat) form.requestSubmit();
      return;
    }
    if (event.ctrlKey || event.metaKey || target.matches("textarea, select, input:not([type=radio], [type=checkbox])")) return;
    const control = controlFor(event.key.toLowerCase(), target);
    if (!control) return;
    event.preventDefault();
    control.click();
    (control.closest(".option")?.querySelector(".inner :is(input, textarea)") ?? control).focus();
  }

  withStorage(dropOldDrafts);
  document.getElementById("live").addEventListener("updated", followQueue);
  if (!form || !("isOpen" in form.dataset)) return;
  if ("wasSent" in form.dataset) save();
  else restore();
  form.addEventListener("input", save);
  for (const name of ["input", "submit"]) form.addEventListener(name, () => (isTouched = true));
  // The second click of a double click may land on the next question's button.
  form.addEventListener("click", (event) => event.detail > 1 && event.target.matches("button") && event.preventDefault());
  document.addEventListener("keydown", onKey);
  const wrong = form.querySelector(":is(input, textarea)[aria-invalid], [aria-invalid] input");
  if (wrong) wrong.focus();
  else form.querySelector("input:not([type=hidden]), textarea")?.focus({ preventScroll: true });
})();
