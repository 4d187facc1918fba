"""Gradio web interface for a model, served on localhost."""

import functools
import html
import os
from collections.abc import Callable
from typing import Any

from storygen_jax.api.model import Model, load
from storygen_jax.common_types import PathLike
from storygen_jax.errors import StorygenError, require
from storygen_jax.pretrained.hub import BUNDLED

os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"  # Gradio reads it on import.
try:
    import gradio as gr
except ModuleNotFoundError:
    raise StorygenError("the demo requires Gradio: pip install 'gradio>=6,<7', or the demo extra") from None

MAX_INPUT_CHARACTERS = 2000
MAX_QUEUE_SIZE = 16
ALTERNATIVE_COUNT = 4
DEFAULT_CONTEXT = "Tom had a cat. One day it went missing. He searched the garden. He looked under the sofa."


def demo(model: PathLike | Model = BUNDLED, *, port: int | None = None, block: bool = True) -> gr.Blocks:
    """Serves the demo page on 127.0.0.1.

    Args:
        model: A loaded model, or a path that `load` accepts.
        port: TCP port. Defaults to the first free port from 7860.
        block: Whether to block until the server stops. A notebook renders the page inline and never blocks.

    Returns:
        The launched Gradio application.
    """
    require(port is None or 0 < port < 2**16, f"port must be from 1 to 65535, got {port}")
    loaded_model = model if isinstance(model, Model) else load(model)
    with gr.Blocks(title="storygen-jax", analytics_enabled=False) as page:
        gr.Markdown("# storygen-jax")
        if "story" in loaded_model.tasks:
            with gr.Tab("Write a story"):
                _build_story_tab(loaded_model)
        if "ending" in loaded_model.tasks:
            with gr.Tab("End a story"):
                _build_ending_tab(loaded_model)
    page.queue(max_size=MAX_QUEUE_SIZE, default_concurrency_limit=1, api_open=False)
    page.launch(
        server_name="127.0.0.1",
        server_port=port,
        share=False,
        ssr_mode=False,
        mcp_server=False,
        enable_monitoring=False,
        max_file_size=1,
        footer_links=[],
        # The default theme fetches its fonts from Google.
        theme=gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"]),
        prevent_thread_lock=not block,
    )
    return page


def _build_story_tab(model: Model) -> None:
    has_planner = "planner" in model.engine("story").roles

    @_wrap_event_handler
    def generate_outlines(title: str, seed: int) -> tuple[gr.Radio, str]:
        stories = model.write(title, n=ALTERNATIVE_COUNT, seed=seed or 0)
        outlines = list(dict.fromkeys(story.outline or "" for story in stories))
        return gr.Radio(outlines, value=outlines[0], visible=True), outlines[0]

    @_wrap_event_handler
    def generate_story(title: str, outline: str, seed: int) -> tuple[str, str]:
        story = model.write(title, outline=outline.strip() or None, seed=seed or 0)
        return story.outline or "", story.text

    with gr.Row():
        title_box = _make_input_textbox("Title", "Back to school", scale=4)
        seed_box = gr.Number(0, label="Seed", precision=0, scale=1)
    plan_button = gr.Button("Plan outlines", visible=has_planner)
    outline_radio = gr.Radio([], label="Pick an outline", visible=False)
    outline_box = _make_input_textbox(
        "Outline", info="Edit it, or leave it empty to generate one.", visible=has_planner
    )
    write_button = gr.Button("Write the story", variant="primary")
    story_box = gr.Textbox(label="Story", lines=3, interactive=False)
    plan_button.click(generate_outlines, [title_box, seed_box], [outline_radio, outline_box], api_name="plan")
    title_box.change(
        lambda: (gr.Radio([], value=None, visible=False), ""),
        None,
        [outline_radio, outline_box],
        api_name="reset",
    )
    outline_radio.input(lambda selected: selected, outline_radio, outline_box, api_name="pick")
    write_button.click(
        generate_story, [title_box, outline_box, seed_box], [outline_box, story_box], api_name="write"
    )


def _build_ending_tab(model: Model) -> None:
    @_wrap_event_handler
    def generate_endings(
        context: str, keyphrase: str, surprise: float
    ) -> tuple[list[tuple[str, str | None]], str]:
        keyphrases = [keyphrase] if keyphrase.strip() else []
        endings = model.end(context, n=ALTERNATIVE_COUNT, keyphrases=keyphrases, surprise=surprise)
        spans = [
            (text, "keyphrase" if is_keyphrase else None) for text, is_keyphrase in endings[0].highlighted()
        ]
        return spans, "\n".join(ending.text for ending in endings)

    context_box = _make_input_textbox("Story so far", DEFAULT_CONTEXT, lines=2)
    with gr.Row():
        keyphrase_box = _make_input_textbox(
            "Your keyphrase", info="Optional: a phrase of the story for the ending to use."
        )
        default_surprise = model.get_pipeline("ending").default_decode_settings.surprise
        surprise_slider = gr.Slider(
            -1, 1, default_surprise, step=0.05, label="Surprise", info="From common words to rare ones."
        )
    end_button = gr.Button("End the story", variant="primary")
    highlighted_context = gr.HighlightedText(
        label="Keyphrases", show_inline_category=False, color_map={"keyphrase": "orange"}
    )
    endings_box = gr.Textbox(label="Endings", lines=ALTERNATIVE_COUNT, interactive=False)
    end_button.click(
        generate_endings,
        [context_box, keyphrase_box, surprise_slider],
        [highlighted_context, endings_box],
        api_name="end",
    )


def _make_input_textbox(label: str, value: str = "", **options: Any) -> gr.Textbox:
    # No max_length: a browser would silently truncate pasted text.
    return gr.Textbox(value, label=label, interactive=True, **options)


def _wrap_event_handler(handler: Callable[..., Any]) -> Callable[..., Any]:
    """Adds an input length check to `handler`, and converts its `StorygenError` to `gr.Error`."""

    @functools.wraps(handler)
    def call_handler(*values: Any) -> Any:
        try:
            length = max(len(str(value)) for value in values)
            require(
                length <= MAX_INPUT_CHARACTERS,
                f"an input can have at most {MAX_INPUT_CHARACTERS:,} characters, got {length:,}",
            )
            return handler(*values)
        except StorygenError as error:
            # Gradio renders the message as HTML, and it may contain user input.
            raise gr.Error(html.escape(str(error)), print_exception=False) from None

    return call_handler
