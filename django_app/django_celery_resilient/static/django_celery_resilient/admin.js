// Conveniences only: every page works without this script.
"use strict";
{
    const fetchPage = async (url, options) => {
        const response = await fetch(url, options);
        if (!response.ok || response.redirected) {
            throw new Error(`${url} answered ${response.status}`);
        }
        return new DOMParser().parseFromString(await response.text(), "text/html");
    };

    // Nodes with the same identity are updated in place. A link or a form is the same only while it leads to the
    // same address, so that focus never passes to another row's button.
    const identity = (node) =>
        node.nodeType === Node.ELEMENT_NODE
            ? [node.nodeName, ...["id", "href", "action", "name"].map((name) => node.getAttribute(name)),
               node.matches(".rs-scroll") && node.firstElementChild.id].join()
            : node.nodeName;

    // Changes only what differs, which keeps focus, scrolling, selected text, typing and open <details>.
    const update = (shown, fresh) => {
        if (shown.nodeType !== Node.ELEMENT_NODE) {
            if (shown.nodeValue !== fresh.nodeValue) {
                shown.nodeValue = fresh.nodeValue;
            }
            return;
        }
        if (shown.matches("input")) {
            return;
        }
        for (const name of new Set([...shown.getAttributeNames(), ...fresh.getAttributeNames()])) {
            const value = fresh.getAttribute(name);
            if (name !== "open" && value !== shown.getAttribute(name)) {
                value === null ? shown.removeAttribute(name) : shown.setAttribute(name, value);
            }
        }
        const rest = [...shown.childNodes];
        for (const child of [...fresh.childNodes]) {
            // White space is everywhere, so text matches only the very next node.
            const candidates = child.nodeType === Node.ELEMENT_NODE ? rest : rest.slice(0, 1);
            const at = candidates.findIndex((each) => identity(each) === identity(child));
            if (at < 0) {
                shown.insertBefore(child, rest[0] ?? null);
            } else {
                rest.splice(0, at).forEach((gone) => gone.remove());
                update(rest.shift(), child);
            }
        }
        rest.forEach((gone) => gone.remove());
    };

    // An element with data-live="<seconds>" is fetched afresh for as long as the server keeps marking it.
    const keepLive = (element) => {
        if (!element.dataset.live) {
            return;
        }
        setTimeout(async () => {
            if (!document.hidden) {
                const page = await fetchPage(location.href, { signal: AbortSignal.timeout(30000) }).catch(() => null);
                const fresh = page?.getElementById(element.id);
                element.classList.toggle("rs-stale", !fresh);
                // Nothing may move between the press and the release of a click.
                if (fresh && !element.querySelector(":active")) {
                    update(element, fresh);
                }
            }
            keepLive(element);
        }, element.dataset.live * 1000);
    };

    const previewAsTyped = (panel, form) => {
        let timer, latest;
        const refresh = async () => {
            const values = new URLSearchParams(new FormData(form));
            values.delete("csrfmiddlewaretoken");
            const asked = (latest = fetchPage(`${panel.dataset.preview}?${values}`));
            const answer = await asked.catch(() => null);
            if (asked === latest) {
                panel.classList.toggle("rs-stale", !answer);
                answer && panel.replaceChildren(...answer.body.childNodes);
            }
        };
        form.addEventListener("input", () => {
            clearTimeout(timer);
            timer = setTimeout(refresh, 200);
        });
    };

    const trackTicks = (form) => {
        const all = form.querySelector("[data-tick-all]");
        const boxes = [...form.querySelectorAll("input[type=checkbox][name=ids]")];
        const show = () => {
            const ticked = boxes.filter((box) => box.checked).length;
            boxes.forEach((box) => box.closest("tr").classList.toggle("rs-ticked", box.checked));
            form.querySelectorAll("[data-needs-tick]").forEach((button) => (button.disabled = !ticked));
            all.checked = ticked === boxes.length;
        };
        all.hidden = false;
        all.addEventListener("change", () => boxes.forEach((box) => (box.checked = all.checked)));
        form.addEventListener("change", show);
        window.addEventListener("pageshow", show);
    };

    // Picking a step means starting from it. The form may have arrived with a live update.
    document.addEventListener("change", ({ target }) => {
        if (target.dataset.chooses) {
            target.form.elements.how.value = target.dataset.chooses;
        }
    });

    document.addEventListener("DOMContentLoaded", () => {
        document.querySelectorAll("[data-live]").forEach(keepLive);
        document.querySelectorAll("[data-tick-all]").forEach((all) => trackTicks(all.form));
        for (const panel of document.querySelectorAll("[data-preview]")) {
            previewAsTyped(panel, document.getElementById("retrypolicy_form"));
        }
        for (const menu of document.querySelectorAll(".rs-filters select")) {
            menu.addEventListener("change", () => menu.form.requestSubmit());
        }
    });
}
