"""The pages of `tune` and `fit`, in the words that the terminal has for them."""

from pathlib import Path

from stepscope.analysis.loaded import LoadedJob
from stepscope.common.records.fit import Fit
from stepscope.common.records.tuning import Tuning
from stepscope.common.secrets import mask
from stepscope.render.html import render_page
from stepscope.render.page import PageData
from stepscope.render.page.content import memory_content, page_table
from stepscope.render.page.listings import listing
from stepscope.render.page.timeline.texts import Texts
from stepscope.render.terminal import answers as words

_PATCH_LINES = 2000


def tuning_page(tuning: Tuning, folder: Path) -> str:
    """`folder` is the tuning's own, whose place the page leaves out."""
    paths = filter(None, [tuning.patch, *(trial.patch for trial in tuning.trials)])
    texts = {path: Path(path).read_text("utf-8", errors="replace") for path in paths}

    def content(room: float) -> PageData:
        return {
            "title": folder.name,
            "tuning": tuning,
            "words": words,
            "patches": {path: [*map(mask, text.splitlines())] for path, text in texts.items()},
            "most_lines": int(_PATCH_LINES * room),
            "local": lambda text: text.replace(f"{folder.absolute()}/", ""),
            "packed": {"timelines": {}, "texts": []},
        }

    return render_page("tuning.html", content)


def fit_page(answers: list[tuple[Fit, LoadedJob | None]], folder: Path) -> str:
    """Each answer comes with its snapshot, if it has one."""

    def content(room: float) -> PageData:
        texts, views = Texts(room), []
        for fit, run in answers:
            view: PageData = {"fit": fit, "memory": None}
            if run and fit.memory and (memory := memory_content(run.job)):
                view["memory"] = memory
                view["owners"] = listing("memory", page_table(run, "memory"), texts, room)
            views.append(view)
        packed = {"timelines": {}, "texts": texts.listed()}
        return {"title": folder.name, "views": views, "words": words, "packed": packed}

    return render_page("fit.html", content)
