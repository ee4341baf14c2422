// Starts the chat page, or says why it cannot. This is a classic script, since a page that was opened as a file gets no
// modules.
{
  const PATIENCE_SECONDS = 30;
  const status = /** @type {HTMLElement} */ (document.getElementById("status"));
  const { search: version } = new URL(/** @type {HTMLScriptElement} */ (document.currentScript).src);

  /** This page may have come from the HTTP cache, from before a new export. Reloading asks the server for it. */
  const isOutdated = async () => {
    const [visit] = /** @type {PerformanceNavigationTiming[]} */ (performance.getEntriesByType("navigation"));
    if (visit?.type === "reload") return false;
    return (await (await fetch("runtime/version.json", { cache: "no-cache" })).json()) !== version;
  };

  const start = async () => {
    if (await isOutdated().catch(() => false)) return location.reload();
    await import("./chat.js");
  };

  if (location.protocol === "file:")
    status.textContent = "This page needs a web server. It cannot be opened as a file.";
  else {
    const giveUp = () => {
      status.textContent = "The page's scripts could not be downloaded. Reload the page.";
    };
    const timer = setTimeout(giveUp, 1000 * PATIENCE_SECONDS);
    start()
      .catch(giveUp)
      .finally(() => clearTimeout(timer));
  }
}
