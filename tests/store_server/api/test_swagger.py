def test_starting_and_serving_the_api_browser_logs_nothing(start_server):
    """An embedded store's log reaches the trainer's terminal, so a library's warning would be in every run."""
    server = start_server("--log-level", "warning")
    for path in ("/docs", "/docs/static/swagger-ui-bundle.js", "/openapi.json"):
        assert server.http.get(path).status_code == 200
    assert server.log.read_text() == ""
