"use strict";
const MOST_SHOWN_CHARACTERS = 200000;

for (const base of document.querySelectorAll(".base")) base.textContent = new URL(".", location).href;

function request(form) {
  const file = form.querySelector("[type=file]")?.files[0];
  const text = form.querySelector("textarea")?.value;
  switch (form.dataset.mode) {
    case "json": return [text, "application/json"];
    case "text": return [text, "text/plain"];
    case "npy": return [file, "application/x-npy"];
    case "file": return [file, file?.type];
  }
  const parts = new FormData();
  for (const [name, value] of new FormData(form)) if (value !== "") parts.append(name, value);
  return [parts];
}

async function show(response, reply) {
  const type = response.headers.get("content-type") ?? "";
  if (/^text\/|json/.test(type)) {
    let text = "";
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let chunk; text.length < MOST_SHOWN_CHARACTERS && !(chunk = await reader.read()).done; ) {
      text += chunk.value;
      reply.textContent = text.slice(0, MOST_SHOWN_CHARACTERS);
    }
    if (text.length >= MOST_SHOWN_CHARACTERS) reply.append("\n(cut short)");
    return reader.cancel();
  }
  const blob = await response.blob();
  const url = URL.createObjectURL(blob);
  const [tag, properties] = type.startsWith("image/")
    ? ["img", { src: url, alt: "The reply" }]
    : ["a", { href: url, download: "reply", textContent: `Save ${blob.size} bytes of ${type}` }];
  reply.append(Object.assign(document.createElement(tag), properties));
}

for (const form of document.forms) {
  const status = form.querySelector(".status");
  const reply = form.querySelector(".reply");
  let running;
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    running?.abort();
    const { signal } = (running = new AbortController());
    const [body, type] = request(form);
    const token = document.getElementById("token").value;
    const headers = {};
    if (type) headers["Content-Type"] = type;
    if (token) headers.Authorization = `Bearer ${token}`;
    const report = (text, kind) => Object.assign(status, { textContent: text, className: `status ${kind}` });
    report("waiting", "");
    reply.replaceChildren();
    const started = performance.now();
    try {
      const response = await fetch(form.getAttribute("action"), { method: "POST", body, headers, signal });
      reply.hidden = false;
      await show(response, reply);
      report(`${response.status} in ${Math.round(performance.now() - started)} ms`, response.ok ? "good" : "bad");
    } catch (error) {
      if (!signal.aborted) report(error.message, "bad");
    }
  });
}
