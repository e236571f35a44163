// Talks to the server. Addresses are relative, so that the page also works under a proxy's prefix.

const KEY_STORE = "gears-key";

class Refused extends Error {
  constructor(status, {message, code}) {
    super(message);
    this.status = status;
    this.code = code;
  }
}

/** The reply, or a `Refused` with the server's words. Its status is 0 if the server did not answer. */
async function ask(route, {headers, ...options} = {}) {
  const key = sessionStorage.getItem(KEY_STORE);
  const authorization = key ? {Authorization: `Bearer ${key}`} : {};
  const reply = await fetch(route, {...options, headers: {...headers, ...authorization}}).catch(() => {
    throw new Refused(0, {message: "The server does not answer."});
  });
  if (reply.ok) return reply;
  const body = await reply.json().catch(() => null);
  throw new Refused(reply.status, body?.error ?? {message: `The server answered ${reply.status}.`});
}

const askJson = async (route, options) => (await ask(route, options)).json();

function asDataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}

/** One job's files. They are fetched by script, since a video element cannot send the key. */
class Files {
  #urls = new Map();
  #isReleased = false;

  async fetchMissing(routes) {
    const missing = [...new Set(routes)].filter(route => route && !this.#urls.has(route));
    await Promise.allSettled(missing.map(async route => {
      const blob = await (await ask(route)).blob();
      if (!this.#isReleased) this.#urls.set(route, URL.createObjectURL(blob));
    }));
  }

  urlOf = route => this.#urls.get(route) ?? "";

  release() {
    this.#isReleased = true;
    this.#urls.forEach(url => URL.revokeObjectURL(url));
  }
}
