// The page at /: the form, the list of jobs, and which of them is on show.

const JOBS_AT_A_TIME = 10;
const LIST_MILLISECONDS = 3000;

let setup = null;
let watched = null;
let jobsListed = JOBS_AT_A_TIME;
let listed = null;
let listings = 0;
/** The last request that got no answer. Sent again with its key, it cannot start a second job. */
let unanswered = null;

function complain(message) {
  $("#complaint").textContent = message ?? "";
  $("#complaint").hidden = !message;
}

/** A handler that shows what goes wrong in it. */
const guarded = handler => async event => {
  event?.preventDefault();
  complain(null);
  try {
    await handler();
  } catch (error) {
    if (error.status === 401) lock();
    else complain(error.message);
  }
};

function lock() {
  if (sessionStorage.getItem(KEY_STORE)) complain("That is not the server's key.");
  sessionStorage.removeItem(KEY_STORE);
  setup = null;
  watched?.stop();
  $("#order").hidden = $("#history").hidden = true;
  $("#unlock").hidden = false;
  $("#key").focus();
}

async function openPage() {
  setup = await askJson("page/setup");
  $("#unlock").hidden = true;
  $("#order").hidden = false;
  $("#model").textContent = `Video search on ${setup.model}`;
  $("#image-choice").hidden = setup.takes_image === "never";
  $("#size").placeholder = setup.size;
  $("#seconds").placeholder = setup.seconds;
  if (setup.examples.length) $("#prompt").placeholder = `Describe a video, such as: ${setup.examples[0]}`;
  const methods = [...new Set([setup.method, ...setup.methods])];
  $("#method").replaceChildren(...methods.map(method => el("option", method)));
  $("#legend").replaceChildren($("#legend > summary"), legend([setup.method]));
  $("#prompt").focus();
  watchChosenJob();
  await listJobs();
}

async function requestFields() {
  const fields = {prompt: $("#prompt").value, keep_candidates: true};
  for (const name of ["seconds", "size", "seed"]) fields[name] = $(`#${name}`).value.trim() || null;
  if ($("#method").value !== setup.method) fields.method = $("#method").value;
  const [image] = $("#image").files;
  if (image) fields.input_reference = await asDataUrl(image);
  return fields;
}

async function post(fields) {
  const body = JSON.stringify(fields);
  if (unanswered?.body !== body) unanswered = {body, key: crypto.getRandomValues(new Uint32Array(4)).join("-")};
  const headers = {"Content-Type": "application/json", "Idempotency-Key": unanswered.key};
  const job = await askJson("v1/videos", {method: "POST", body, headers});
  unanswered = null;
  return job;
}

async function generate() {
  $("#generate").disabled = true;
  try {
    const fields = await requestFields();
    // A search whose candidates are too many to keep can still be run, and followed by its scores.
    const job = await post(fields).catch(error => {
      if (error.code !== "too_many_videos") throw error;
      return post({...fields, keep_candidates: false});
    });
    location.hash = job.id;
  } finally {
    $("#generate").disabled = false;
  }
}

async function deleteWatchedJob() {
  const {id, job} = watched;
  if (job.status === "completed" && !confirm("Delete this video from the server?")) return;
  await ask(`v1/videos/${encodeURIComponent(id)}`, {method: "DELETE"});
  location.hash = "";
}

function watchChosenJob() {
  watched?.stop();
  const id = location.hash.slice(1);
  watched = id && setup ? new Watch(id, refreshList) : null;
}

function jobRow(job) {
  const started = new Date(1000 * job.created_at).toLocaleString([], {dateStyle: "medium", timeStyle: "short"});
  const link = el("a",
    statusBadge(job),
    Object.assign(el("span.prompt", job.prompt), {dir: "auto"}),
    el("small", [job.scores && `total ${fixed(job.scores.total)}`, job.method, started].filter(Boolean).join(" · ")));
  link.href = `#${job.id}`;
  if (job.id === watched?.id) link.ariaCurrent = "true";
  return el("li", link);
}

async function listJobs() {
  const number = ++listings;
  const jobs = [];
  let page = {has_more: true};
  while (page.has_more && jobs.length < jobsListed) {
    page = await askJson(`v1/videos?limit=${JOBS_AT_A_TIME}${page.last_id ? `&after=${page.last_id}` : ""}`);
    jobs.push(...page.data);
  }
  if (number !== listings) return;
  $("#history").hidden = !jobs.length;
  $("#more").hidden = !page.has_more;

  // Drawing the rows again would take the keyboard's focus from them.
  const content = JSON.stringify([watched?.id, jobs.map(job => [job.id, job.status, job.progress])]);
  if (content !== listed) $("#jobs").replaceChildren(...jobs.map(jobRow));
  listed = content;
}

/** A failure is not worth a message, since the next round tries again. */
function refreshList() {
  if (setup && !document.hidden) listJobs().catch(() => {});
}

function showChosenImage() {
  const [image] = $("#image").files;
  const preview = $("#image-preview");
  URL.revokeObjectURL(preview.src);
  if (image) Object.assign(preview, {src: URL.createObjectURL(image), alt: image.name, title: image.name});
  preview.hidden = $("#remove-image").hidden = !image;
  $("#choose-image").hidden = Boolean(image);
}

$("#unlock").onsubmit = guarded(() => {
  sessionStorage.setItem(KEY_STORE, $("#key").value.trim());
  $("#key").value = "";
  return openPage();
});
$("#order").onsubmit = guarded(generate);
$("#prompt").onkeydown = event => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("#generate").click();
};
$("#delete").onclick = guarded(deleteWatchedJob);
$("#more").onclick = guarded(() => {
  jobsListed += JOBS_AT_A_TIME;
  return listJobs();
});
$("#choose-image").onclick = () => $("#image").click();
$("#image").onchange = showChosenImage;
$("#remove-image").onclick = () => {
  $("#image").value = "";
  showChosenImage();
};
window.onhashchange = () => {
  watchChosenJob();
  refreshList();
};
setInterval(refreshList, LIST_MILLISECONDS);
guarded(openPage)();
