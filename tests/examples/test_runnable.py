from tests.support.serving import ROOT, serve


def test_each_caller_gets_its_own_ranking():
    texts = ["a fork", "corks", "bottle"]
    with serve("examples/runnable", ROOT) as server:
        replies = [server.post_later("/rank", {"query": q, "texts": texts}) for q in texts * 8]
        best = [reply.result().json()[0] for reply in replies]
        assert best == [{"text": text, "score": 1.0} for text in texts * 8]
        assert server.post("/rank", {"query": "cork", "texts": []}).status_code == 400
