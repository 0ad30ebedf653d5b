from prometheus_client.parser import text_string_to_metric_families
from support.models import PUPPET
from support.server import until


def test_the_page_counts_invocations_only(endpoint):
    model, server = endpoint.script(PUPPET), endpoint.server
    statuses = [model.run(code).status for code in ("", "", "1 / 0")]
    assert statuses == [200, 200, 500]
    assert server.get("/ping").status == 200
    assert server.invoke({}, path="/models/unknown/invoke").status == 404

    page = server.get("/metrics")
    assert page.headers["Content-Type"].startswith("text/plain; version=0.0.4")
    samples = [s for f in text_string_to_metric_families(page.body.decode()) for s in f.samples]
    counts = [(s.labels, s.value) for s in samples if s.name == "sageserve_requests_total"]
    labels = {"model": model.name}
    assert counts == [(labels | {"status": "200"}, 2), (labels | {"status": "500"}, 1)]
    for histogram in ("request_seconds", "queue_wait_seconds", "batch_size"):
        assert model.metric(f"sageserve_{histogram}_count") == 3
        assert model.metric(f"sageserve_{histogram}_bucket", le="+Inf") == 3
    assert model.metric("sageserve_queue_wait_seconds_sum") > 0
    assert model.metric("sageserve_workers") == 1
    assert server.metric("sageserve_model_loads_total", status="200") == 1
    assert (
        0 < model.metric("sageserve_model_memory_bytes") < server.metric("sageserve_memory_bytes")
    )


def test_a_scripts_own_metrics_appear_with_bounded_labels(endpoint):
    model = endpoint.script(PUPPET)
    code = (
        "from ts.metrics.dimension import Dimension as D\n"
        "from ts.metrics.metric_type_enum import MetricTypes as T\n"
        "context.metrics.add_counter('Rows seen', 2, dimensions=[D('model', 'a\"\\n,b:c')])\n"
        "context.metrics.add_time('Step', 7.5)\n"
        "context.metrics.add_metric('Score', 0.3, 'unit', metric_type=T.HISTOGRAM)"
    )
    assert model.run(code).status == model.run(code).status == 200
    name = "sageserve_custom_counter_Rows_seen_total"
    until(lambda: model.metric(name, custom_model='a"\n,b:c') == 4)
    assert model.metric("sageserve_custom_gauge_Step") == 7.5
    assert model.metric("sageserve_custom_histogram_Score_count") == 2

    flood = "for n in range(500): context.metrics.add_counter('Ids', 1, dimensions=[D('id', n)])"
    assert model.run(f"{code}\n{flood}").status == 200
    until(lambda: model.metric("sageserve_custom_dropped_total") == 303)
    assert model.metric("sageserve_custom_counter_Ids_total") == 197
