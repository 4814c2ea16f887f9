import json
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from logs import as_json, click_rows, printed
from servers import eventually, serving

import manyhot as mh

ROWS = click_rows(5, seed=2)


@pytest.fixture(scope="module")
def newer(folder, model, next_log):
    as_json("train", next_log, "--from", model, "--out", folder / "newer")
    return folder / "newer"


def publish(model, live):
    """The version, and what it predicts."""
    printed("export", model, "--out", live, "--overwrite")
    scores = mh.Classifier.load(live).predict_proba(ROWS)[:, 1]
    return as_json("inspect", live)["version"], scores


def workers_of(server):
    pid = server.process.pid
    return [*map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())]


def test_workers_take_new_models_with_no_failed_or_mixed_request(tmp_path, model, newer):
    live, done = tmp_path / "live", threading.Event()
    wanted = dict([publish(model, live)])
    with serving(live, "--workers", 2) as server, ThreadPoolExecutor(2) as pool:

        def ask():
            answers = []
            while not done.wait(0.005):
                answers.append(server.post({"rows": ROWS}))
            return answers

        asking = [pool.submit(ask) for _ in range(2)]
        try:
            for swaps, source in enumerate((newer, model, newer), 1):
                wanted |= [publish(source, live)]
                eventually(lambda n=swaps: server.metrics()["manyhot_model_swaps_total"] == 2 * n)
        finally:
            done.set()
        answers = [answer for future in asking for answer in future.result()]
        assert {answer["model"] for _, answer in answers} == wanted.keys()
        for status, answer in answers:
            assert status == 200
            assert answer["predictions"] == pytest.approx(wanted[answer["model"]])
        eventually(lambda: server.metrics()["manyhot_rows_total"] == len(answers) * len(ROWS))
        for worker in workers_of(server):
            mapped = [
                x for x in Path(f"/proc/{worker}/maps").read_text().split("\n") if ".safet" in x
            ]
            assert len(mapped) == 1
            assert "deleted" not in mapped[0]
            assert str(live) not in mapped[0]

        first = workers_of(server)
        os.kill(first[0], signal.SIGKILL)
        eventually(lambda: {*workers_of(server)} - {*first})
        assert server.post({"rows": ROWS})[1]["model"] == [*wanted][-1]
        eventually(lambda: server.metrics()["manyhot_rows_total"] == (len(answers) + 1) * len(ROWS))
        server.process.terminate()
        assert server.process.wait(60) == 0


@pytest.mark.parametrize("workers", [1, 2])
def test_rewritten_files_and_a_cleaned_temporary_folder_do_no_harm(
    tmp_path, monkeypatch, model, newer, workers
):
    live, temporary = tmp_path / "live", tmp_path / "temporary"
    _, scores = publish(model, live)
    temporary.mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    with serving(live, "--workers", workers) as server:
        assert any(temporary.iterdir()) == (workers > 1)
        shutil.rmtree(temporary)
        for path in live.iterdir():
            path.write_bytes(b"")
        assert server.post({"rows": ROWS})[1]["predictions"] == pytest.approx(scores)
        shutil.rmtree(live)
        publish(newer, live)
        eventually(lambda: server.metrics()["manyhot_model_swaps_total"] == workers)


def test_a_damaged_model_is_refused_and_a_stop_waits_for_requests(tmp_path, model, newer):
    old_version, _ = publish(model, tmp_path / "old")
    new_version, scores = publish(newer, tmp_path / "new")
    shutil.copytree(tmp_path / "new", tmp_path / "damaged")
    part = max((tmp_path / "damaged").iterdir(), key=lambda path: path.stat().st_size)
    part.write_bytes(part.read_bytes()[:-4] + b"oops")
    (live := tmp_path / "live").symlink_to("old")
    with serving(live) as server:
        (tmp_path / "link").symlink_to("damaged")
        (tmp_path / "link").replace(live)
        eventually(lambda: "is damaged" in server.log)
        assert server.post({"rows": ROWS})[1]["model"] == old_version
        assert server.metrics()["manyhot_model_refusals_total"] == 1
        shutil.copy(tmp_path / "new" / part.name, part)
        eventually(lambda: server.version() == new_version)

        body = json.dumps({"rows": ROWS}).encode()
        with server.connect() as connection:
            connection.request("POST", "/predict", body[:9], {"Content-Length": len(body)})
            server.get("/health")
            server.process.terminate()
            eventually(lambda: not is_listening(server))
            connection.send(body[9:])
            assert json.load(connection.getresponse())["predictions"] == pytest.approx(scores)
        assert server.process.wait(60) == 0


def is_listening(server):
    try:
        return server.get("/health")
    except OSError:
        return False
