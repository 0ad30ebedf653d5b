"""The two models of a search, some texts, and what sentence-transformers makes of them."""

from support.pretrained import SENTENCES, downloaded

EMBEDDER, RERANKER = SENTENCES, "cross-encoder/ms-marco-MiniLM-L6-v2"
QUEUE_SIZE = 3
QUERY = "How many people live in Berlin?"
DOCUMENTS = [
    "Berlin is well known for its museums.",
    "Größe: très bien 👍",
    "About 3.7 million people live in Berlin.",
    "Many people live in cities, and some of them work there too.",
]
TOO_LONG = " ".join(DOCUMENTS * 15)  # Neither model can read all of it.


def base_url(server):
    return f"http://127.0.0.1:{server.port}/v1"


class Library:
    """Both models, loaded by sentence-transformers."""

    def __init__(self):
        from sentence_transformers import CrossEncoder, SentenceTransformer

        self._embedder = SentenceTransformer(str(downloaded(EMBEDDER)), device="cpu")
        self._reranker = CrossEncoder(str(downloaded(RERANKER)), device="cpu")

    def encode(self, texts, **options):
        return self._embedder.encode(texts, **options)

    def count_tokens(self, texts):
        return int(self._embedder.preprocess(texts)["attention_mask"].sum())

    def predict(self, query, documents, **options):
        return self._reranker.predict([(query, each) for each in documents], **options)
