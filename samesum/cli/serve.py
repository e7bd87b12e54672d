"""`samesum serve`."""

from contextlib import closing
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from samesum.cli.flags import with_options
from samesum.core.errors import InputError
from samesum.core.files import read_text
from samesum.core.launchers import existing_place
from samesum.core.settings.sampling_params import MAX_TOP_LOGPROBS, PROCESSED, RAW
from samesum.core.text.conversations import is_template_text
from samesum.core.text.replies import FORMATS
from samesum.loaded import LoadedModel
from samesum.options import Options
from samesum.server.protocol.served import DEFAULT_MAX_LOGPROBS, ServedModel
from samesum.server.settings import ServerSettings

REQUIRED_PACKAGES = ("fastapi", "uvicorn", "prometheus_client")


def _require_packages() -> None:
    if not all(map(find_spec, REQUIRED_PACKAGES)):
        raise InputError(f"the server is not installed; run: pip install {' '.join(REQUIRED_PACKAGES)} llguidance")


def _read_template(path: Path) -> str:
    template = read_text(path)
    if not is_template_text(template):
        raise InputError(f"--chat-template {path} holds no Jinja template; give a file that does")
    return template


@with_options()
def serve(
    options: Options,
    model_name: Annotated[str | None, Argument(metavar="MODEL", help="The same as --model.")] = None,
    host: Annotated[str, Option(help="Any but a loopback address needs --api-key.")] = ServerSettings.host,
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = ServerSettings.port,
    api_key: Annotated[
        list[str] | None, Option(envvar="SAMESUM_API_KEY", help="Guards all routes but /health. May be repeated.")
    ] = None,
    allowed_origins: Annotated[
        list[str] | None, Option(help="A web page's origin that may send requests. May be repeated.")
    ] = None,
    admin_folder: Annotated[
        Path | None, Option(help="Turn on the routes that pause, reset and load. They read only in this folder.")
    ] = None,
    served_model_name: Annotated[
        list[str] | None, Option(help="What requests call the model. May be repeated.", show_default="MODEL")
    ] = None,
    chat_template: Annotated[Path | None, Option(help="A file with another chat template.")] = None,
    reply_format: Annotated[
        str | None,
        Option(
            "--reply-format",
            "--tool-call-parser",
            help=f"How the model writes tool calls and reasoning: {', '.join(FORMATS)}.",
            show_default="by its template",
        ),
    ] = None,
    generation_config: Annotated[
        str, Option(help="auto takes the checkpoint's sampling defaults, and vllm does not.")
    ] = "auto",
    logprobs_mode: Annotated[str, Option(help=f"{RAW}, or {PROCESSED}: those that it samples with.")] = RAW,
    max_logprobs: Annotated[
        int, Option(min=0, max=MAX_TOP_LOGPROBS, help="The most top logprobs that a request may ask for.")
    ] = DEFAULT_MAX_LOGPROBS,
    max_body_bytes: Annotated[int, Option(min=1, help="The largest request.")] = ServerSettings.max_body_bytes,
    max_queued: Annotated[int, Option(min=1, help="The most sequences that run or wait.")] = ServerSettings.max_queued,
    shutdown_timeout: Annotated[
        int, Option(min=0, help="Seconds that open requests get after SIGTERM.")
    ] = ServerSettings.shutdown_timeout,
) -> None:
    """Answer OpenAI's API over HTTP, with bits that do not depend on the load."""
    settings = ServerSettings(
        host=host,
        port=port,
        api_keys=tuple(api_key or ()),
        allowed_origins=tuple(allowed_origins or ()),
        admin_folder=admin_folder,
        max_body_bytes=max_body_bytes,
        max_queued=max_queued,
        shutdown_timeout=shutdown_timeout,
    )
    if model_name and options.model not in (Options.model, model_name):
        raise InputError(f"the model is both {model_name} and {options.model}; give it once")
    options = replace(options, model=model_name or options.model)
    if existing_place(options.launcher):
        raise InputError("the server starts its own ranks; run it without torchrun or --launcher external")
    template = _read_template(chat_template) if chat_template else None
    _require_packages()
    from samesum.server import running

    with running.bound_socket(settings) as bound, closing(LoadedModel(options)) as model:
        if template:
            model.tokenizer = model.tokenizer.with_options(chat_template=template)
        served = ServedModel(
            model,
            served_model_name or [options.model],
            generation_config=generation_config,
            max_logprobs=max_logprobs,
            logprobs_mode=logprobs_mode,
            reply_format=reply_format,
        )
        running.serve(served, settings, bound)
