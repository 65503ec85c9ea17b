import zlib
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from langchain_core.documents import Document
from langchain_core.embeddings import Embeddings
from langchain_core.language_models import FakeListChatModel
from langchain_core.outputs import Generation
from langchain_tests.integration_tests import SyncCacheTestSuite, VectorStoreIntegrationTests

import amserve
from amserve.adapters.langchain import AmserveSemanticCache, AmserveVectorStore


@pytest.fixture(params=["embedded", "address", "http_address"])
def db(request):
    """An empty database. The adapters take the synchronous client."""
    if request.param == "embedded":
        database = amserve.open()
    else:
        request.getfixturevalue("remote")  # drops the server's channels
        database = amserve.connect(getattr(request.getfixturevalue("server"), request.param))
    with database:
        yield database


class WordEmbeddings(Embeddings):
    """The sum of a random vector for each of the first 20 words, whatever their order and case."""

    def embed_query(self, text):
        seeds = [zlib.crc32(word.encode()) for word in text.lower().split()[:20]]
        return sum(np.random.default_rng(seed).standard_normal(64) for seed in seeds).tolist()

    def embed_documents(self, texts):
        return list(map(self.embed_query, texts))


class TestStandardVectorStore(VectorStoreIntegrationTests):
    @pytest.fixture
    def vectorstore(self, db):
        return AmserveVectorStore(db, "documents", self.get_embeddings())


class TestStandardCache(SyncCacheTestSuite):
    @pytest.fixture
    def cache(self, db):
        return AmserveSemanticCache(db, "answers", WordEmbeddings())


def test_filters_scopes_and_nested_metadata(db):
    store = AmserveVectorStore(db, "documents", WordEmbeddings(), scope="acme")
    metadata = {"year": 2024, "author": {"name": "A"}, "page": None, "$ref": 1, "_unfiltered": 2}
    documents = [
        Document("red apple", id="a", metadata={"year": 2019}),
        Document("red apple pie", id="b", metadata=metadata),
        Document("red car", id="c", metadata={"year": 2025}),
    ]
    store.add_documents(documents)
    recent = {"year": {"$gte": 2020}}
    assert store.similarity_search("red apple", 5, filter=recent) == documents[1:]
    retriever = store.as_retriever(search_type="mmr", search_kwargs={"k": 2, "lambda_mult": 0.1})
    assert retriever.invoke("apple red") == documents[::2]
    assert AmserveVectorStore(db, "documents", WordEmbeddings()).similarity_search("red") == []
    with pytest.raises(amserve.InvalidArgument):
        store.delete()
    store.delete(filter=recent)
    assert store.get_by_ids(["a", "b", "c"]) == documents[:1]


def test_a_chat_hits_only_with_the_same_history_and_a_similar_question(db):
    cache = AmserveSemanticCache(db, "answers", WordEmbeddings())
    model = FakeListChatModel(responses=list("123456"), cache=cache)

    def ask(instructions, question):
        return model.invoke([("system", instructions), ("human", question)]).content

    instructions, document = "Answer briefly. " * 30, "Some long document. " * 60
    assert ask(instructions, "where is my card") == "1"
    assert ask(instructions, "My card is where") == "1"
    assert ask(instructions, "close the account") == "2"
    assert ask("Answer in French.", "where is my card") == "3"
    assert [ask(instructions, document + end) for end in ("Who?", "When?", "Who?")] == list("454")


def test_ids_are_text_and_numpy_metadata_is_filterable():
    store = AmserveVectorStore(amserve.open(), "documents", WordEmbeddings())
    metadata = {"page": np.int64(3), "tags": ("a", "b"), "source": Path("a.pdf")}
    assert store.add_texts(["red", "blue"], [metadata, {}], ids=[0, 1]) == ["0", "1"]
    where = {"page": 3, "tags": "a", "source": "a.pdf"}
    (document,) = store.similarity_search("blue", filter=where)
    store.delete([document.id])
    assert [document.id for document in store.get_by_ids([0, 1])] == ["1"]


def test_a_scope_keyword_is_not_ignored():
    store = AmserveVectorStore(amserve.open(), "documents", WordEmbeddings())
    store.add_documents([Document("red", id="a")], batch_size=100)
    with pytest.raises(amserve.InvalidArgument, match="scope"):
        store.add_texts(["blue"], scope="acme")
    with pytest.raises(amserve.InvalidArgument, match="scope"):
        store.delete(["a"], scope="acme")
    assert store.similarity_search("blue") == [Document("red", id="a")]


def test_a_cache_outlives_its_channel_and_applies_its_own_threshold(db):
    answer, embedding = [Generation(text="a week")], Mock(wraps=WordEmbeddings())
    cache = AmserveSemanticCache(db, "answers", embedding)
    for _ in range(2):
        for name in db.channels():
            db.drop(name)
        assert cache.lookup("how long is delivery", "model") is None
        cache.update("how long is delivery", "model", answer)
        assert cache.lookup("how long is delivery", "model") == answer
    assert embedding.embed_query.call_count == 1
    assert cache.lookup("how long is shipping", "model") is None
    lenient_cache = AmserveSemanticCache(db, "answers", embedding, min_score=0.5)
    assert lenient_cache.lookup("how long is shipping", "model") == answer
    cache.update("write a novel", "model", [Generation(text="x" * 2**20)])
    assert cache.lookup("write a novel", "model") is None


async def test_relevance_is_the_cosine_clipped_at_zero():
    vectors = {"same": [2, 0], "near": [0.6, 0.8], "opposite": [-1, 0]}
    embedding = Mock(embed_query=vectors.get, embed_documents=lambda _: [*vectors.values()])
    store = await AmserveVectorStore.afrom_texts(list(vectors), embedding)
    pairs = await store.asimilarity_search_with_relevance_scores("same")
    assert [score for _, score in pairs] == pytest.approx([1, 0.6, 0], abs=1e-6)
    retriever = store.as_retriever(
        search_type="similarity_score_threshold", search_kwargs={"score_threshold": 0.5}
    )
    assert [item.page_content for item in await retriever.ainvoke("same")] == ["same", "near"]
