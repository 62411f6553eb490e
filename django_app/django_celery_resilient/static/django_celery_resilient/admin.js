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

    // Replacing it now would swallow a click, or lose somebody's typing, focus or selection.
    const isInUse = (element) => element.querySelector(":active, :focus-visible") || !getSelection().isCollapsed;

    // An element with data-live="<seconds>" is fetched afresh for as long as the server keeps marking it.
    const keepLive = (element) => {
        if (!element?.dataset.live) {
            return;
        }
        setTimeout(async () => {
            if (!document.hidden) {
                const page = await fetchPage(location.href).catch(() => null);
                const fresh = page?.getElementById(element.id);
                element.classList.toggle("rs-stale", !fresh);
                if (fresh && !isInUse(element)) {
                    for (const details of element.querySelectorAll("details[id][open]")) {
                        fresh.querySelector(`#${details.id}`)?.setAttribute("open", "");
                    }
                    element.replaceWith(fresh);
                    element = fresh;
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
