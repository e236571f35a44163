// The job that is on show. It is followed until it ends, and its card is drawn again as candidates arrive.

const POLL_MILLISECONDS = 400;
const STATUS_WORDS = {queued: "Waiting", in_progress: "Searching", completed: "Done", failed: "Failed"};

const hasEnded = job => job.status === "completed" || job.status === "failed";
const pause = milliseconds => new Promise(resolve => setTimeout(resolve, milliseconds));

function statusBadge(job) {
  const percentage = job.status === "in_progress" ? ` ${job.progress}%` : "";
  return el(`span.badge.${job.status}`, STATUS_WORDS[job.status] + percentage);
}

/** Until there is a winner, the card shows the candidate with the best total. */
function withBestSoFar(item) {
  const shown = item.candidates.filter(candidate => candidate.video && candidate.scores);
  const [best] = shown.sort((a, b) => totalOf(b) - totalOf(a));
  return item.video || !best ? item : {...item, video: best.video, isBestSoFar: true};
}

class Watch {
  #files = new Files();
  #drawn = null;
  #isStopped = false;
  job = null;

  /** `onEnd` is called when the job has ended or is gone. */
  constructor(id, onEnd) {
    this.id = id;
    this.#follow().then(() => this.#isStopped || onEnd());
  }

  stop() {
    this.#isStopped = true;
    this.#files.release();
    releaseVideos($("#job-card"));
    $("#job-card").replaceChildren();
    $("#job").hidden = true;
  }

  async #follow() {
    while (!this.#isStopped) {
      try {
        const job = await askJson(`page/jobs/${encodeURIComponent(this.id)}`);
        await this.#show(job);
        if (hasEnded(job)) return;
      } catch (error) {
        if (!(error instanceof Refused || error instanceof TypeError)) throw error;
        if (this.#isStopped) return;
        if (error.status === 404) return this.#showGone();
        // A server that is restarting goes on with the job.
        $("#status").replaceChildren(el("span.badge.failed", "Reconnecting"));
      }
      await pause(POLL_MILLISECONDS);
    }
  }

  async #show(job) {
    const item = withBestSoFar(preparedItem(job.view));
    await this.#files.fetchMissing([item.video, item.image?.preview, ...item.candidates.map(each => each.video)]);
    if (this.#isStopped) return;
    this.job = job;

    $("#job").hidden = false;
    $("#status").replaceChildren(statusBadge(job));
    $("#progress").hidden = hasEnded(job);
    $("#progress").value = job.progress;
    $("#delete").hidden = false;
    $("#delete").textContent = hasEnded(job) ? "Delete" : "Cancel";
    $("#job-error").hidden = !job.error;
    $("#job-error").textContent = job.error?.message ?? "";
    const download = job.status === "completed" ? this.#files.urlOf(item.video) : "";
    Object.assign($("#download"), {hidden: !download, href: download, download: `${job.id}.mp4`});
    this.#drawCard(item, JSON.stringify(job.view));
  }

  /** Drawing starts every video again, so it is done only if something has changed. */
  #drawCard(item, content) {
    if (content === this.#drawn) return;
    this.#drawn = content;
    const card = itemCard(item, {urlOf: this.#files.urlOf, notes: [item.isBestSoFar && "the best so far"]});
    releaseVideos($("#job-card"));
    $("#job-card").replaceChildren(card);
  }

  #showGone() {
    $("#job").hidden = false;
    $("#status").replaceChildren(el("span.badge", "This job has been deleted"));
    for (const control of ["#progress", "#delete", "#download", "#job-error"]) $(control).hidden = true;
  }
}
