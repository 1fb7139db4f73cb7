"""Against a mock on loopback, for what a real server cannot be made to do; then a real one."""

import json
import os
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from mlc_lab.scripts.eval import battery, report
from mlc_lab.scripts.eval.score import main

import mlc_lab
from mlc_lab import Example, UserError, experiments
from mlc_lab.base.errors import IncompleteError
from mlc_lab.evaluation import runner as evaluation
from mlc_lab.experiments import Result
from mlc_lab.learners import language as learner
from mlc_lab.learners.prompts import LanguageSettings
from mlc_lab.learners.served import Server
from mlc_lab.tasks.shortcuts import WordByWord

KEY = "sk-not-a-real-key-123456"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def word_by_word(prompt):
    pairs = (line[3:].split("OUT:") for line in prompt.splitlines() if line[:3] == "IN:")
    query = prompt.split('"')[1]
    support = [Example(tuple(i.split()), tuple(o.split())) for i, o in pairs]
    return " ".join(WordByWord().answer(support, [tuple(query.split())])[0])


class Mock(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.bodies, self.lock, self.released = [], threading.Lock(), threading.Event()
        self.busy = self.most_busy = 0
        self.last = None
        self.fault = lambda number, body: None


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.bodies.append(body)
            server.last = self
            fault = server.fault(len(server.bodies), body)
            server.busy += 1
            server.most_busy = max(server.most_busy, server.busy)
        message = {"role": "assistant", "content": word_by_word(body["messages"][0]["content"])}
        with server.lock:
            server.busy -= 1
        if fault == "hang":
            server.released.wait(20)
        if fault not in ("drop", "hang"):
            status, content = fault or (
                200,
                {"choices": [{"finish_reason": "stop", "message": message}]},
            )
            text = json.dumps(content).encode()
            self.send_response(status)
            for header in {
                "Content-Type": "application/json",
                "Content-Length": len(text),
                "retry-after-ms": 1,
            }.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(text)

    def log_message(self, *_):
        pass


@pytest.fixture
def mock(monkeypatch):
    server = Mock()
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{server.server_port}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    yield server
    server.released.set()
    server.shutdown()
    server.server_close()


def register(**settings):
    Path("configs").mkdir(exist_ok=True)
    Path("configs/models.json").write_text(json.dumps({"m": {"model": "openai:mock", **settings}}))


def score(*flags, out="out", episodes=3):
    main(
        [
            "validation",
            "--models",
            "m",
            "word_by_word",
            f"--episodes={episodes}",
            f"--out-dir={out}",
            *flags,
        ]
    )


def incomplete(capsys, *flags, **options):
    with pytest.raises(SystemExit) as stop:
        score(*flags, **options)
    printed = capsys.readouterr()
    assert (stop.value.code, "incomplete: m lacks" in printed.err) == (1, True)
    return printed.out + printed.err


def files(folder):
    return {
        p.name: p.read_bytes()
        for p in Path(folder).iterdir()
        if p.name not in ("run.json", learner.STORE_FILE)
    }


def test_rate_limits_time_outs_and_dropped_connections_are_retried(mock):
    register(timeout=1, concurrency=3, extra_body={"top_k": 1})
    faults = {2: (429, {}), 3: "drop", 5: "hang", 7: (503, {})}
    mock.fault = lambda number, _: faults.get(number)
    score()
    served, direct = (
        [r["prediction"] for r in Result("out").table() if r["model"] == m]
        for m in ("m", "word_by_word")
    )
    assert served == direct
    assert (len(mock.bodies), mock.most_busy <= 3) == (34, True)
    assert {k: v for k, v in mock.bodies[0].items() if k != "messages"} == {
        "model": "mock",
        "max_tokens": 2048,
        "temperature": 0,
        "top_k": 1,
    }


@pytest.mark.parametrize(
    "fault",
    [
        "drop",
        (429, {}),
        (200, {"error": "busy"}),
        (200, {"choices": [{"message": "RED"}]}),
        (200, {"choices": [{"message": {"content": None}}]}),
        (200, {"choices": [{"finish_reason": "error", "message": {}}]}),
        (200, {"choices": [{"finish_reason": "aborted", "message": {"content": "RED"}}]}),
        (200, {"choices": [{"finish_reason": "stop", "message": {}, "error": {"code": 502}}]}),
    ],
)
@pytest.mark.slow
def test_a_failed_request_is_no_wrong_answer_and_only_it_is_asked_again(mock, capsys, fault):
    register(retries=0)
    mock.fault = lambda number, _: fault if number == 12 else None
    incomplete(capsys)
    assert [summary.model for summary in Result("out").summaries] == ["word_by_word"]
    report.main(["out", "--out-dir=report"])
    assert "m has not finished validation" in Path("report/index.html").read_text()
    assert ",m," not in Path("report/tables/verdicts.csv").read_text()
    score()
    assert len(mock.bodies) == 31
    score(out="whole")
    assert files("out") == files("whole")


@pytest.mark.slow
def test_a_run_killed_at_four_fifths_asks_only_for_the_rest(mock):
    register(concurrency=1)
    reached = threading.Event()
    mock.fault = lambda number, _: (reached.set() or "hang") if number == 41 else None
    arguments = ["validation", "--models", "m", "word_by_word", "--episodes=5", "--out-dir=out"]
    with subprocess.Popen([sys.executable, "-m", "mlc_lab.scripts.eval.score", *arguments]) as run:
        assert reached.wait(120)
        run.kill()
    main(arguments)
    assert len(mock.bodies) == 41 + 10
    resumed = Path("out").rename("resumed")
    main(arguments)
    assert files(resumed) == files("out")
    assert (resumed / "run.json").read_text() == Path("out/run.json").read_text()


def test_other_code_never_pays_for_a_reply_again_unasked(mock, monkeypatch, refusal):
    arguments = ["validation", "--models=m=openai:mock", "--episodes=1", "--out-dir=out"]
    main(arguments)
    before = Result("out").table()
    monkeypatch.setattr(evaluation, "own_code_hash", lambda: "other")
    Path("out", learner.STORE_FILE).rename("moved")
    assert "would repeat 10 requests" in refusal(main, *arguments)
    assert not Path("out/.progress").exists()
    main([*arguments, "--replies=moved"])
    assert (Result("out").table(), Result("out").run["code_sha256"]) == (before, "other")
    assert len(mock.bodies) == 10


def test_dry_runs_limits_and_rescoring_ask_no_more_than_they_say(mock, capsys):
    register()
    score("--dry-run")
    assert "30 requests would be made" in capsys.readouterr().out
    assert (mock.bodies, Path("out").exists()) == ([], False)
    incomplete(capsys, "--max-requests=13")
    score("--dry-run")
    assert "17 requests would be made" in capsys.readouterr().out
    score()
    score("--overwrite", "--decoder-cap=20")
    assert len(mock.bodies) == 30
    score("--overwrite", "--support-order=sorted")
    assert len(mock.bodies) == 60
    assert Result("out").run["models"]["m"]["identity"]["support_order"] == "sorted"


def test_a_key_reaches_no_file_or_message_and_a_refusal_stops_the_asking(mock, capsys):
    register(concurrency=1)
    echo = {"choices": [{"finish_reason": "stop", "message": {"content": f"RED {KEY}"}}]}
    mock.fault = lambda number, _: (
        (200, echo) if number < 11 else (401, {"error": f"Bad key {KEY}"})
    )
    printed = incomplete(capsys)
    assert len(mock.bodies) == 11
    assert "Bad key [key]" in printed
    assert not any(KEY.encode() in p.read_bytes() for p in Path("out").rglob("*") if p.is_file())


@pytest.mark.parametrize(
    ("message", "reason", "reply", "status"),
    [
        ({"content": None, "reasoning_content": "RED"}, "length", "<think>RED</think>", "cut_off"),
        ({"content": "RED", "reasoning": "BLUE\r\n"}, "stop", "<think>BLUE\n</think>RED", "ok"),
        ({"content": [{"type": "text", "text": "RED"}]}, "end_turn", "RED", "ok"),
        ({"content": None}, "stop", "", "empty_reply"),
        ({"content": "RED"}, "MAX_TOKENS", "RED", "cut_off"),
        ({"content": "RED"}, "model_length", "RED", "cut_off"),
        ({"content": "=1+1"}, "stop", "=1+1", "no_answer_found"),
    ],
)
def test_reasoning_is_kept_and_never_read_as_the_answer(mock, message, reason, reply, status):
    mock.fault = lambda *_: (200, {"choices": [{"finish_reason": reason, "message": message}]})
    rows = experiments.validation(["openai:mock"], "out", limit=1).table()
    assert {(row["reply"], row["status"]) for row in rows} == {(reply, status)}


def test_another_address_or_another_seed_gets_replies_of_its_own(mock):
    entries = {
        name: {"model": "openai:mock", "base_url": f"{os.environ['OPENAI_BASE_URL']}/{name}"}
        for name in "ab"
    }
    Path("configs").mkdir()
    Path("configs/models.json").write_text(json.dumps(entries))
    sampling = experiments.LanguageOptions({"temperature": 1})
    experiments.validation(["a", "b", "s@0=a", "s@1=a"], "out", limit=1, language=sampling)
    assert len(mock.bodies) == 40


def test_a_server_that_wants_the_newer_name_for_the_token_limit_gets_it(mock):
    complaint = {
        "error": {"message": "'max_tokens' is not supported. Use 'max_completion_tokens' instead."}
    }
    mock.fault = lambda _, body: (400, complaint) if "max_tokens" in body else None
    assert "incomplete" not in experiments.validation(["openai:mock"], "out", limit=1).run


def test_a_temperature_that_the_model_refuses_stops_the_run_and_none_sends_none(mock, refusal):
    complaint = {"error": {"message": "'temperature' does not support 0 with this model."}}
    mock.fault = lambda _, body: (400, complaint) if "temperature" in body else None
    flags = ["validation", "--models=openai:mock", "--episodes=1", "--out-dir=o", "--concurrency=1"]
    assert "--temperature none" in refusal(main, *flags)
    assert len(mock.bodies) == 1
    main([*flags, "--temperature", "none"])
    assert len(Result("o").table()) == 10


def test_filtered_prompts_do_not_stop_the_others(mock, capsys):
    register(concurrency=1)
    filtered = {"choices": [{"finish_reason": "content_filter: HATE", "message": {"content": "R"}}]}
    mock.fault = lambda number, _: (200, filtered) if number <= 12 else None
    incomplete(capsys)
    assert len(mock.bodies) == 30
    score()
    assert len(mock.bodies) == 42


def test_a_server_that_cuts_prompts_is_refused_and_none_of_its_replies_is_kept(mock, refusal):
    choices = [{"finish_reason": "stop", "message": {"content": "RED"}}]
    flags = ["validation", "--models=openai:mock", "--episodes=1", "--out-dir=out"]
    mock.fault = lambda *_: (200, {"choices": choices, "usage": {"prompt_tokens": 8}})
    assert "it cuts prompts" in refusal(main, *flags)
    asked = len(mock.bodies)
    mock.fault = lambda *_: (200, {"choices": choices, "usage": {"prompt_tokens": 0}})
    main(flags)
    assert len(mock.bodies) == asked + 10


def completion(message, **more):
    return 200, {"choices": [{"finish_reason": "stop", "message": message}], **more}


def test_a_loaded_model_asks_again_once_its_server_is_mended(mock):
    model, support = mlc_lab.load("openai:mock"), {"dax": "RED"}
    mock.fault = lambda *_: (400, {"error": {"message": "The prompt is too long"}})
    with pytest.raises(UserError, match="context"):
        model.ask(support, "dax")
    mock.fault = lambda *_: (404, {})
    assert mlc_lab.evaluate([model], limit=1).run["incomplete"]
    mock.fault = lambda *_: None
    assert "incomplete" not in mlc_lab.evaluate([model], limit=1).run
    # No token of the benchmark, by which its replies were read until now.
    assert model.ask({"dax": "jump"}, "dax") == "jump"


def test_a_failed_request_of_a_loaded_model_is_no_wrong_answer_of_its_user(mock):
    model = mlc_lab.load("openai:mock")
    mock.fault = lambda *_: (404, {})
    with pytest.raises(IncompleteError):
        model.ask({"dax": "RED"}, "dax")
    wrapper = type("Wrapper", (), {"answer": staticmethod(model.answer)})()
    with pytest.raises(UserError, match="requests to openai:mock failed"):
        mlc_lab.evaluate([wrapper], limit=1)


def test_a_server_that_is_down_is_given_up_for_the_rest_of_a_run(mock):
    register(concurrency=1, retries=0)
    mock.fault = lambda *_: (503, {})
    assert mlc_lab.evaluate(["m"], limit=60).run["incomplete"] == {"m": 60}
    assert len(mock.bodies) == 8


def test_a_server_that_counts_only_uncached_tokens_is_not_taken_to_cut_prompts(mock):
    def counting(number, body):
        is_cached = number > 1 and body["messages"][0]["content"][:20] == opening[0]
        opening.append(body["messages"][0]["content"][:20])
        return completion({"content": "RED"}, usage={"prompt_tokens": 9 if is_cached else 900})

    register(concurrency=1)
    opening, mock.fault = [], counting
    score(episodes=1)
    assert [row["prediction"] for row in Result("out").table()][:10] == ["RED"] * 10


def test_one_refusal_does_not_stop_a_constrained_run(mock):
    register(constrain=True, concurrency=1)
    messages = [{"content": '{"answer": ["RED"]}'}, {"content": None, "refusal": "I cannot."}]
    mock.fault = lambda number, _: completion(messages[number == 3])
    score(episodes=1)
    assert Result("out").summaries[0].unread == 0.1


def test_an_address_keeps_its_query_and_gets_none_of_openais_headers(mock, monkeypatch):
    monkeypatch.setenv("OPENAI_ORG_ID", "org-mine")
    monkeypatch.setenv("OPENAI_PROJECT_ID", "project-mine")
    register(base_url=os.environ["OPENAI_BASE_URL"] + "?api-version=1")
    score(episodes=1)
    assert mock.last.path == "/v1/chat/completions?api-version=1"
    assert "-mine" not in str(mock.last.headers)


def test_an_empty_address_is_none(monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", "")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    client = Server(LanguageSettings(model="openai:m"))._client  # It is built, and never called.
    assert client.base_url.host == "api.openai.com"


@pytest.mark.parametrize(("cut", "warnings"), [(5, 0), (6, 1)])
def test_a_run_warns_when_most_replies_are_cut_off(mock, capsys, cut, warnings):
    choices = [{"finish_reason": "length", "message": {"content": "<think>RED"}}]
    mock.fault = lambda number, _: (200, {"choices": choices}) if number <= cut else None
    main(["validation", "--models=openai:mock", "--episodes=1", "--out-dir=out"])
    assert capsys.readouterr().err.count("Raise --max-tokens") == warnings


def test_a_constrained_server_gets_a_schema_and_must_keep_to_it(mock, refusal):
    def replying(content):
        return lambda *_: (200, {"choices": [{"message": {"content": content}}]})

    arguments = ["validation", "--models=openai:mock", "--episodes=1", "--constrain"]
    assert "did not hold its reply to the schema" in refusal(main, *arguments, "--out-dir=a")
    schema = mock.bodies[0]["response_format"]["json_schema"]["schema"]
    colours, prompt = schema["properties"]["answer"]["items"]["enum"], mock.bodies[0]["messages"]
    assert {*colours} == {word for word in prompt[0]["content"].split() if word.isupper()} - {
        "IN:",
        "OUT:",
    }
    mock.fault = lambda *_: (400, {"error": {"message": "response_format is unknown"}})
    assert "takes no schema" in refusal(main, *arguments, "--out-dir=b")
    mock.fault = replying(json.dumps({"answer": colours[:2]}))
    main([*arguments, "--out-dir=c"])
    assert {*Result("c").predictions["prediction"]} == {" ".join(colours[:2])}
    assert Result("c").summaries[0].strict_accuracy is None


def test_only_a_prompt_that_asks_for_the_mark_has_a_strict_score(mock):
    register()
    score(out="marked")
    assert "between <answer> and </answer>" in mock.bodies[0]["messages"][0]["content"]
    marked = Result("marked").summaries[0]
    assert marked.strict_accuracy == 0 < marked.accuracy
    score("--prompt=plain", episodes=2)
    asked = len(mock.bodies)
    score("--prompt=plain", episodes=3)
    prompts = [body["messages"][0]["content"] for body in mock.bodies[asked:]]
    assert len(prompts) == 10
    assert all(prompt.endswith("Reply with that output alone.") for prompt in prompts)
    assert Result("out").summaries[0].strict_accuracy is None


def test_bad_input_is_named(mock, refusal, monkeypatch):
    arguments = ["validation", "--models=openai:mock", "--episodes=1", "--out-dir=out"]
    mock.fault = lambda *_: (
        400,
        {"error": {"message": "This model's maximum context length is 9"}},
    )
    assert "pass the model's context" in refusal(main, *arguments)
    assert "no prompt file" in refusal(main, *arguments, "--prompt=nowhere.txt")
    monkeypatch.setattr("mlc_lab.base.errors.find_spec", lambda _: None)
    assert "pip install '.[openai]'" in refusal(main, *arguments)
    assert "uv sync --extra hf" in refusal(main, "validation", "--models=hf:any", "--out-dir=out")


def test_every_kind_of_evaluation_takes_a_language_model_and_fresh_words(mock, drawing, capsys):
    models, fresh = ["openai:mock", "oracle"], {"vocabulary": "fresh"}
    probed = experiments.battery(
        models, "b", probes=["identity"], episodes=2, drawing=drawing, **fresh
    )
    one, other = probed.episodes()["identity"]
    assert one.words().isdisjoint({*other.words(), "dax", "lug", "wif", "zup", "fep"})
    usual = experiments.sample_probe("identity", drawing=drawing)[0]
    assert [pair.output for pair in one.queries] == [pair.output for pair in usual.queries]
    changed = experiments.consistency(models, "c", limit=1, changes=["rename", "synonym"], **fresh)
    assert {s.consistency for s in changed.summaries if s.condition == "rename"} == {1}
    human = experiments.human(models, "h", namings=1, **fresh)
    assert {
        s.accuracy for r in (probed, changed, human) for s in r.summaries if s.model == "oracle"
    } == {1}
    assert not any(" dax " in body["messages"][0]["content"] for body in mock.bodies)
    battery.main(["--preview", "--probes=identity", "--exclude=none", "--models=openai:mock"])
    assert "# Its first prompt for openai:mock" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("v.txt", "# mine\r\na, b;c\td e f g h\r\n"),
        ("v.JSON", "{words: ['a','b','c','d','e','f','g','h',]}"),
    ],
)
def test_a_vocabulary_file_renames_episodes(name, text):
    Path(name).write_text(text, encoding="utf-8-sig")
    result = experiments.validation(["ideal"], "out", limit=3, vocabulary=name)
    assert {word for row in result.table() for word in row["input"].split()} <= set("abcdefgh")
    usual = experiments.validation(["ideal"], "usual", limit=3)
    assert result.summaries == usual.summaries


@pytest.mark.slow
def test_a_real_server_gives_the_replies_of_the_local_model(monkeypatch):
    local = experiments.LanguageOptions({"max_tokens": 12})
    direct = experiments.validation(
        {"m": f"hf:{SMOL}"}, "local", limit=1, language=local, device="cpu"
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        Path(sys.executable).with_name("transformers"),
        "serve",
        SMOL,
        "--host=127.0.0.1",
        f"--port={port}",
        "--device=cpu",
        "--dtype=float32",
    ]
    quiet = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with subprocess.Popen(command, env=os.environ | quiet) as server:
        try:
            for _ in range(240):
                assert server.poll() is None
                try:
                    urllib.request.urlopen(f"http://127.0.0.1:{port}/health").close()
                    break
                except OSError:
                    time.sleep(0.5)
            options = experiments.LanguageOptions(
                {"max_tokens": 12, "base_url": f"http://127.0.0.1:{port}/v1"}
            )
            served = experiments.validation(
                {"m": f"openai:{SMOL}"}, "served", limit=1, language=options
            )
        finally:
            server.kill()
    assert served.table() == direct.table()
    assert all(row["reply"] for row in served.table())
