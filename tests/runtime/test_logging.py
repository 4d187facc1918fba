"""Tests that log messages can be silenced and redirected through the `logging` module."""

import io
import logging

from storygen_jax.runtime.logging import _configure_logger, log_info

LOGGER = logging.getLogger("storygen_jax")


def test_log_info_writes_message_verbatim_to_current_stderr(capsys):
    log_info("100% of %s")
    assert capsys.readouterr() == ("", "100% of %s\n")
    assert not LOGGER.propagate


def test_log_info_is_silent_on_non_primary_process(capsys, monkeypatch):
    monkeypatch.setattr("storygen_jax.runtime.logging.is_primary_process", lambda: False)
    log_info("message")
    assert capsys.readouterr().err == ""


def test_level_set_before_import_silences_messages(capsys):
    LOGGER.setLevel(logging.WARNING)
    try:
        _configure_logger()
        log_info("message")
    finally:
        LOGGER.setLevel(logging.INFO)
    assert capsys.readouterr().err == ""


def test_handler_set_before_import_redirects_messages(capsys, monkeypatch):
    stream = io.StringIO()
    with monkeypatch.context() as patch:
        patch.setattr(LOGGER, "handlers", [logging.StreamHandler(stream)])
        _configure_logger()
        log_info("message")
    assert stream.getvalue() == "message\n"
    assert capsys.readouterr().err == ""
