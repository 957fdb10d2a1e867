"""The support matrix, and the pages around it."""

import html
import re

from opblame.store.tables import Worker
from opblame.verifier.schema.report import TargetResult, Upgrade
from tests.service.in_process import report_of
from tests.service.swept import finish, get, parts, start, swept
from tests.service.test_dashboard import csrf, sign_in

OLD = {"Gather/empty": "right", "Gather/int32": "wrong", "Add/plain": "right", "Trilu/upper": "refused"}
NEW = OLD | {"Gather/empty": "crashed", "Trilu/upper": "right"}


def words(page):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", page.raise_for_status().text)).split())


def matrix(browser, query=""):
    """Each op's cells, as a screen reader hears them."""
    rows = re.findall(r'<tr>\s*<th scope="row">(.*?)</th>(.*?)</tr>', browser.get(f"/support{query}").text, re.S)
    return {op: re.findall(r'title="(.*?)"', cells) for op, cells in rows}


def follow(browser, page, pattern):
    return browser.get(html.unescape(re.search(f'href="([^"]*{pattern}[^"]*)"', page.text)[1]))


def two_versions(service):
    service.announce("onnxruntime", "onnxruntime@old")
    return swept(service, "onnxruntime", "1.10.0", NEW), swept(service, "onnxruntime@old", "1.9.0", OLD)


def test_the_matrix_has_a_column_for_each_version_and_marks_what_changed(service):
    newer, _ = two_versions(service)
    swept(service, "openvino", "2026.1", {"Add/plain": "right"})
    browser, _ = sign_in(service)
    assert list(matrix(browser).items()) == [
        ("Gather", ["1 wrong, 1 right", "1 crashed, 1 wrong, 1 broke", "Not swept"]),
        ("Add", ["1 right"] * 3),
        ("Trilu", ["1 refused", "1 right, 1 mended", "Not swept"]),
    ]
    filters = {"q=TRI": ["Trilu"], "outcome=failing": ["Gather"], "outcome=changed": ["Gather", "Trilu"]}
    for query, ops in (filters | {"outcome=refused": ["Trilu"], "target=openvino": ["Add"], "suite=aten": []}).items():
        assert list(matrix(browser, f"?{query}")) == ops
    assert matrix(browser, f"?sweep={newer['id']}")["Trilu"] == ["1 right"]


def test_a_cell_opens_its_cases_and_their_reproducers(service):
    two_versions(service)
    browser, _ = sign_in(service)
    cases = follow(browser, browser.get("/support"), "op=Gather")
    assert "wrong Gather/int32 Gather/int32 is wrong ✕ wrong" in words(cases)
    assert "right Gather/empty Gather/empty is right ‼ crashed" in words(cases)
    assert b"onnxruntime@old-Gather-int32/repro.py" in follow(browser, cases, "reproducers").content


def test_two_versions_are_compared_only_where_both_were_checked(service):
    two_versions(service)
    swept(service, "onnxruntime", "1.10.0", {"Mul/new": "wrong", "Div/late": "wrong"})
    swept(service, "onnxruntime@old", "1.9.0", {"Div/late": "not_checked"})
    text = words(sign_in(service)[0].get("/support/changes"))
    assert "Broke 1 Mended 1 Checked on both 4" in text
    assert re.findall(r"[▼▲] (\w+ \w+)", text) == ["broke Gather", "mended Trilu"]


def test_the_matrix_is_of_the_project_in_the_box_and_knows_a_reports_names(service):
    service.announce("onnxruntime", "onnxruntime@old")
    swept(service, "onnxruntime@old", "1.9.0", {"Add/plain": "right"})
    swept(service, "onnxruntime", "1.10.0", {"aten.avg_pool2d/plain": "wrong"})
    swept(service, "onnxruntime", "1.10.0", {"Pad/plain": "right"}, project="later")
    browser, _ = sign_in(service)
    assert [list(matrix(browser, query)) for query in ("", "?project=later")] == [["aten.avg_pool2d", "Add"], ["Pad"]]
    assert list(matrix(browser, "?q=aten.avg_pool2d.default")) == ["aten.avg_pool2d"]
    assert "Nothing compared" in (text := words(browser.get("/support")))
    assert "No change" not in text


def test_the_latest_result_that_checked_a_case_stands_until_it_is_deleted(service):
    swept(service, "onnxruntime", "1.0", {"Gather/a": "wrong", "Add/a": "right"})
    later = swept(service, "onnxruntime", "1.0", {"Gather/a": "right"})
    swept(service, "onnxruntime", "1.0", {"Gather/a": "not_checked"})
    browser, page = sign_in(service)
    assert matrix(browser) == {"Add": ["1 right"], "Gather": ["1 right"]}
    browser.post(f"/sweeps/{later['id']}/delete", data={"csrf": csrf(page)})
    assert matrix(browser) == {"Gather": ["1 wrong"], "Add": ["1 right"]}


def test_the_form_starts_a_sweep_whose_progress_shows(service):
    browser, page = sign_in(service)
    assert "<pre>opblame sweep --target" in browser.get("/support").text
    form = {"csrf": csrf(page), "suite": "onnx", "ops": " Gather,aten.add\tMul, ", "project": ""}
    refused = browser.post("/sweeps/new", data=form)
    assert (refused.status_code, "Tick at least one" in refused.text, "aten.add" in refused.text) == (422, True, True)
    assert "No worker is ready" in words(browser.post("/sweeps/new", data=form | {"target": "onnxruntime"}))
    [sweep] = service.api.get("/sweeps").json()
    assert sweep["options"]["ops"] == ["Gather", "aten.add", "Mul"]
    finish(service, parts(service, sweep)[0], cases={"Gather/a": "wrong"})
    for path in ("/support", "/sweeps", f"/sweeps/{sweep['id']}", "/workers"):
        assert f"1 of {sweep['parts']} parts done" in words(browser.get(path))
    assert "The sweep was cancelled" in words(browser.post(f"/sweeps/{sweep['id']}/cancel", data={"csrf": csrf(page)}))


def test_pages_show_only_the_sessions_project_and_forms_need_a_writer(service):
    theirs, own = swept(service, "onnxruntime", "1.0", OLD, project="vision"), start(service, project="speech")
    admin, (reader, page) = sign_in(service)[0], sign_in(service, service.token("speech", "read")["token"])
    cell = follow(admin, admin.get("/support?project=vision"), "op=Gather").url
    assert matrix(reader) == {}
    for path in (
        *(cell, cell.copy_remove_param("project"), f"/support?sweep={theirs['id']}"),
        "/support/changes?before={0}&after={0}".format(cell.params["column"]),
        *(f"/sweeps/{theirs['id']}{end}" for end in ("", "/report.json", "/reproducers/onnxruntime-Gather-int32")),
    ):
        assert reader.get(path).status_code == 404, path
    for path in ("/sweeps/new", f"/sweeps/{own['id']}/cancel", f"/sweeps/{own['id']}/delete"):
        assert reader.post(path, data={"csrf": csrf(page), "target": "onnxruntime"}).status_code == 403
        assert admin.post(path, data={"target": "onnxruntime"}).status_code == 403
    assert get(service, own)["status"] == "queued"


def test_a_jobs_text_stays_text(service):
    markup = "\"'><img src=x>"
    swept(service, "onnxruntime", "1", {f"{markup}/a": "right"})
    sweep = swept(service, "onnxruntime", f"2{markup}", {f"{markup}/a": "wrong"})
    browser, _ = sign_in(service)
    pages = [browser.get(path) for path in ("/support", "/support/changes", f"/sweeps/{sweep['id']}")]
    for page in (*pages, cases := follow(browser, pages[1], "/cases")):
        assert ("&lt;img src=x" in page.text, "<img src=x" in page.text) == (True, False)
    assert not re.search("[<>']", follow(browser, cases, "reproducers").headers["content-disposition"])


def test_other_pages_offer_what_workers_announce_and_what_runs_have_used(service):
    worker, report = (
        service.announce("onnxruntime", "onnxruntime@old", "acme", "pt2", "@old"),
        report_of(("a", "Trilu")),
    )
    with service.store.database.write() as session:
        session.get_one(Worker, worker.id).versions = {"onnxruntime@old": "1.20.1", "onnxruntime": "1.32.0"}
    report.findings[0].target = "openvino@gone"
    service.finish(service.start(), report)
    browser, _ = sign_in(service)
    assert "onnxruntime 1.32.0 Toolchain old onnxruntime 1.20.1" in words(browser.get("/workers"))
    for path in ("/upload", "/sweeps/new"):
        offered = set(re.findall(r'name="target" value="(.*?)"', browser.get(path).text))
        assert offered & {"onnxruntime@old", "acme", "tensorrt", "pt2", "@old"} == {
            "onnxruntime@old",
            "acme",
            "tensorrt",
        }
    assert {"acme", "openvino@gone"} <= set(re.findall(r'<option value="(.*?)"', browser.get("/").text))


def test_a_runs_page_shows_what_an_upgrade_broke(service):
    report = report_of(("mask", "Trilu"))
    report.targets[0].version = "1.32.0"
    report.targets.append(TargetResult(name="onnxruntime@old", version="1.20.1", verdict="pass"))
    report.upgrades = [Upgrade(before="onnxruntime@old", after="onnxruntime", broke=[report.findings[0].fingerprint])]
    text = words(sign_in(service)[0].get(f"/runs/{service.finish(service.start(), report)['id']}"))
    assert re.search(r"From onnxruntime@old \D*1.20.1\D* to onnxruntime \D*1.32.0\D* broke error Trilu at mask", text)
