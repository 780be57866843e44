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

// Only white space changes, since parsing would round long integers and turn 1.0 into 1.
// A list of plain values stays on one line.
function indented(json) {
  const tokens = json.match(/"(?:[^"\\]|\\.)*"|[[\]{},:]|[^\s"[\]{},:]+/g) ?? [];
  const isBroken = [];  // Of each list or object that is open.
  const newLine = () => `\n${"  ".repeat(isBroken.length)}`;
  return tokens.map((token, at) => {
    if (token === "{" || token === "[") {
      const next = tokens[at + 1];
      isBroken.push(token === "{" ? next !== "}" : next === "{" || next === "[");
      return isBroken.at(-1) ? token + newLine() : token;
    }
    if (token === "}" || token === "]") return isBroken.pop() ? newLine() + token : token;
    if (token === ",") return isBroken.at(-1) ? token + newLine() : ", ";
    return token === ":" ? ": " : token;
  }).join("");
}

async function showText(response, reply, isJson) {
  let text = "";
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let chunk; text.length < MOST_SHOWN_CHARACTERS && !(chunk = await reader.read()).done; ) {
    const isAtEnd = reply.scrollHeight - reply.scrollTop - reply.clientHeight < 4;
    reply.append(chunk.value.slice(0, MOST_SHOWN_CHARACTERS - text.length));
    text += chunk.value;
    if (isAtEnd && !isJson) reply.scrollTop = reply.scrollHeight;
  }
  if (isJson) reply.textContent = indented(text.slice(0, MOST_SHOWN_CHARACTERS));
  if (text.length >= MOST_SHOWN_CHARACTERS) reply.append("\n(cut short)");
  return reader.cancel();
}

async function showFile(response, reply, type) {
  const chunks = [], reader = response.body.getReader();
  for (let chunk, bytes = 0; !(chunk = await reader.read()).done; ) {
    chunks.push(chunk.value);
    reply.textContent = `${bytes += chunk.value.length} bytes so far`;
  }
  const blob = new Blob(chunks, { type }), url = URL.createObjectURL(blob);
  const [tag, properties] = type.startsWith("image/")
    ? ["img", { src: url, alt: "The reply" }]
    : ["a", { href: url, download: "reply", textContent: `Save ${blob.size} bytes of ${type}` }];
  reply.replaceChildren(Object.assign(document.createElement(tag), properties));
}

function show(response, reply) {
  const type = response.headers.get("content-type") ?? "";
  if (!response.body) return;
  if (!/^text\/|json/.test(type)) return showFile(response, reply, type);
  return showText(response, reply, /[/+]json\b/.test(type));
}

function meaningOf({ ok, status, headers }) {
  if (ok) return "";
  const row = document.getElementById(`error-${status}`) ?? document.getElementById(`error-${String(status)[0]}XX`);
  const id = status >= 500 && headers.get("x-bentoml-request-id");
  return `${row?.lastChild.textContent ?? ""}${id ? ` The request's id is ${id}.` : ""}`;
}

for (const form of document.forms) {
  const [status, meaning, reply, stop] = [".status", ".meaning", ".reply", ".stop"].map(each => form.querySelector(each));
  const report = (text, kind) => {
    Object.assign(status, { textContent: text, className: `status ${kind}` });
    stop.hidden = kind !== "running";
  };
  let running;
  stop.addEventListener("click", () => {
    running.abort();
    report("stopped", "");
  });
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    running?.abort();
    const { signal } = (running = new AbortController());
    const [body, type] = request(form);
    const token = document.getElementById("token").value;
    const headers = { Accept: form.dataset.accept };
    if (type) headers["Content-Type"] = type;
    if (token) headers.Authorization = `Bearer ${token}`;
    report("waiting", "running");
    reply.replaceChildren();
    meaning.replaceChildren();
    const started = performance.now();
    let response;
    try {
      response = await fetch(form.getAttribute("action"), { method: "POST", body, headers, signal });
      reply.hidden = false;
      meaning.textContent = meaningOf(response);
      report("receiving", "running");
      await show(response, reply);
      report(`${response.status} in ${Math.round(performance.now() - started)} ms`, response.ok ? "good" : "bad");
    } catch (error) {
      if (!signal.aborted) report(response ? "the reply broke off" : error.message, "bad");
    }
  });
}
