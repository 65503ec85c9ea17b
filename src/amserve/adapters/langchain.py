"""A LangChain vector store and a semantic LLM cache, on a `sparse` channel of any database."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import date
from functools import lru_cache
from itertools import compress
from os import PathLike
from typing import Any, Self
from uuid import uuid4

import msgspec
import numpy as np
from langchain_core.caches import BaseCache
from langchain_core.documents import Document
from langchain_core.embeddings import Embeddings
from langchain_core.messages import message_to_dict, messages_from_dict
from langchain_core.outputs import ChatGeneration, Generation
from langchain_core.vectorstores import VectorStore
from langchain_core.vectorstores.utils import maximal_marginal_relevance

import amserve
from amserve import Channel, Database, Entry
from amserve.api.errors import InvalidArgument, NotFound
from amserve.api.filters import is_valid_field
from amserve.api.inputs import Where
from amserve.api.limits import MAX_PAYLOAD_BYTES
from amserve.api.messages import Identifier

# Holds, as JSON, the metadata that cannot be filtered on, such as nested objects and None.
_UNFILTERED_FIELD = "_unfiltered"
# Embedding models truncate their input, the smaller ones at about this many characters.
DEFAULT_MAX_PROMPT_LENGTH = 1000
_CACHED_EMBEDDINGS = 64  # prompts whose answers are being generated at once


class _LazyChannel:
    """The channel `name`. While it is absent, it has no entries and a store creates it."""

    def __init__(self, database: Database, name: str, options: dict[str, Any]) -> None:
        if not isinstance(database, Database):
            message = f"database must be from amserve.open or amserve.connect, got {database!r:.60}"
            raise InvalidArgument(message, argument="database")
        self._database, self._name, self._options = database, name, options
        self._channel: Channel | None = None

    def call_method(self, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Return the result of `method` of `Channel`, or None if the channel does not exist."""
        with suppress(NotFound):
            self._channel = self._channel or self._database[self._name]
            return method(self._channel, *arguments, **keywords)
        return None

    def store_rows(self, embeddings: list[list[float]], **fields: Any) -> None:
        keys = np.array(embeddings, np.float32)
        if self.call_method(Channel.store, keys, **fields) is None:
            options = {"key_dim": keys.shape[1], **self._options}
            channel = self._database.create(self._name, "sparse", exist_ok=True, **options)
            channel.store(keys, **fields)


class AmserveVectorStore(VectorStore):
    """Documents as entries: the text is the payload. Scores are cosine similarities.

    Each search takes `filter`, a `where` filter on metadata, and the options of `Channel.recall`.

    Args:
        database: The result of `amserve.open` or `amserve.connect`.
        name: A `sparse` channel or its alias. The first document creates it if necessary.
        embedding: Embeds documents and queries.
        scope: Namespace of the documents.
        **options: Options of a new channel.
    """

    def __init__(
        self,
        database: Database,
        name: str,
        embedding: Embeddings,
        *,
        scope: Identifier | None = None,
        **options: Any,
    ) -> None:
        self._lazy = _LazyChannel(database, name, options)
        self._embedding, self._scope = embedding, scope

    @property
    def embeddings(self) -> Embeddings:
        return self._embedding

    @classmethod
    def from_texts(
        cls,
        texts: list[str],
        embedding: Embeddings,
        metadatas: list[dict[str, Any]] | None = None,
        *,
        ids: list[str] | None = None,
        database: Database | None = None,
        name: str = "langchain",
        **kwargs: Any,
    ) -> Self:
        """Return a store of `texts`, in `database` or else in memory."""
        store = cls(amserve.open() if database is None else database, name, embedding, **kwargs)
        store.add_texts(texts, metadatas, ids=ids)
        return store

    def add_texts(
        self,
        texts: Iterable[str],
        metadatas: list[dict[str, Any]] | None = None,
        *,
        ids: Sequence[str | None] | None = None,
        ttl: float | None = None,
        **kwargs: Any,
    ) -> list[str]:
        """Store `texts` atomically, for `ttl` seconds if given, and return their ids."""
        _reject_keywords("add_texts", kwargs.keys() - {"batch_size"})  # from LangChain's `index`
        if not (texts := list(texts)):
            return []
        entry_ids = [str(uuid4() if item is None else item) for item in ids or [None] * len(texts)]
        self._lazy.store_rows(
            self._embedding.embed_documents(texts),
            payloads=[text.encode() for text in texts],
            ids=entry_ids,
            ttl=ttl,
            scope=self._scope,
            metadata=list(map(_pack_metadata, metadatas)) if metadatas else None,
        )
        return entry_ids

    def delete(
        self, ids: list[str] | None = None, *, filter: Where | None = None, **kwargs: Any
    ) -> bool:
        """Delete the documents with these `ids`, or those that pass `filter`."""
        _reject_keywords("delete", kwargs)
        if ids is None and filter is None:
            raise InvalidArgument("delete needs ids or filter", argument="ids")
        entry_ids = None if ids is None else _to_entry_ids(ids)
        self._lazy.call_method(Channel.delete, entry_ids, where=filter, scope=self._scope)
        return True

    def get_by_ids(self, ids: Sequence[str], /) -> list[Document]:
        entries = self._get_entries(_to_entry_ids(ids))
        return [_build_document(entry.id, entry.payload, entry.metadata) for entry in entries]

    def similarity_search(self, query: str, k: int = 4, **kwargs: Any) -> list[Document]:
        return self.similarity_search_by_vector(self._embedding.embed_query(query), k, **kwargs)

    def similarity_search_by_vector(
        self, embedding: list[float], k: int = 4, **kwargs: Any
    ) -> list[Document]:
        return [document for document, _ in self._search(embedding, k, **kwargs)]

    def similarity_search_with_score(
        self, query: str, k: int = 4, **kwargs: Any
    ) -> list[tuple[Document, float]]:
        return self._search(self._embedding.embed_query(query), k, **kwargs)

    def max_marginal_relevance_search(
        self, query: str, k: int = 4, fetch_k: int = 20, lambda_mult: float = 0.5, **kwargs: Any
    ) -> list[Document]:
        cue = self._embedding.embed_query(query)
        return self.max_marginal_relevance_search_by_vector(cue, k, fetch_k, lambda_mult, **kwargs)

    def max_marginal_relevance_search_by_vector(
        self,
        embedding: list[float],
        k: int = 4,
        fetch_k: int = 20,
        lambda_mult: float = 0.5,
        **kwargs: Any,
    ) -> list[Document]:
        entries = self._get_entries(
            [row[0] for row, _ in self._recall(embedding, fetch_k, **kwargs)]
        )
        keys = [entry.key.tolist() for entry in entries]
        indices = maximal_marginal_relevance(np.array(embedding), keys, lambda_mult, k)
        selected = map(entries.__getitem__, indices)
        return [_build_document(entry.id, entry.payload, entry.metadata) for entry in selected]

    def _select_relevance_score_fn(self) -> Callable[[float], float]:
        return lambda cosine: max(cosine, 0.0)

    def _get_entries(self, ids: Sequence[Identifier]) -> list[Entry]:
        return list(filter(None, self._lazy.call_method(Channel.get, ids, scope=self._scope) or ()))

    def _search(self, cue: list[float], k: int, **kwargs: Any) -> list[tuple[Document, float]]:
        return [(_build_document(*row), score) for row, score in self._recall(cue, k, **kwargs)]

    def _recall(
        self,
        cue: list[float],
        k: int,
        filter: Where | None = None,
        score_threshold: float | None = None,
        **options: Any,
    ) -> list[tuple[Any, float]]:
        """Return the id, payload and metadata of each hit, with its score."""
        options.setdefault("min_score", -1 if score_threshold is None else score_threshold)
        result = self._lazy.call_method(
            Channel.recall, cue, k, scope=self._scope, where=filter, **options
        )
        if result is None:
            return []
        rows = zip(result.ids, result.payloads, result.metadata, strict=True)
        return list(compress(zip(rows, result.scores.tolist(), strict=True), result.found))


def _reject_keywords(method_name: str, names: Iterable[str]) -> None:
    """Raise for keywords such as `scope` or `namespace`, since ignoring one would mix tenants."""
    for name in names:
        raise InvalidArgument(f"{method_name} has no keyword {name!r}", argument=name)


def _to_entry_ids(ids: Iterable[Any]) -> list[str]:
    """Return `ids` as text, as `Document` converts them."""
    return [ids] if isinstance(ids, str) else list(map(str, ids))


def _pack_metadata(metadata: dict[str, Any] | None) -> dict[str, Any]:
    try:
        values = msgspec.json.decode(msgspec.json.encode(metadata or {}, enc_hook=_to_builtin))
    except (TypeError, AttributeError) as error:
        raise InvalidArgument(f"metadata is not JSON: {error}", argument="metadatas") from None
    fields = {name: value for name, value in values.items() if is_valid_field(name, value)}
    fields.pop(_UNFILTERED_FIELD, None)
    if others := {name: value for name, value in values.items() if name not in fields}:
        fields[_UNFILTERED_FIELD] = msgspec.json.encode(others).decode()
    return fields


def _to_builtin(value: Any) -> Any:
    is_text = isinstance(value, PathLike | date)  # pandas subclasses datetime
    return str(value) if is_text else value.tolist()  # NumPy's types


def _build_document(entry_id: Identifier, payload: bytes | None, metadata: Any) -> Document:
    fields = metadata or {}
    others = msgspec.json.decode(fields.pop(_UNFILTERED_FIELD, "{}"))
    text = (payload or b"").decode(errors="replace")
    return Document(id=str(entry_id), page_content=text, metadata=fields | others)


class AmserveSemanticCache(BaseCache):
    """Returns a model's earlier answer to a prompt that means the same.

    In a chat, only the last user message is compared by meaning. The earlier messages, the model
    and its parameters must be identical.

    Args:
        database: The result of `amserve.open` or `amserve.connect`.
        name: A `sparse` channel or its alias. The first answer creates it if necessary.
        embedding: Embeds prompts.
        scope: Namespace of the answers, such as a tenant.
        ttl: Seconds for which an answer is kept, or None.
        max_prompt_length: A text with more characters must be identical too.
        min_score: The lowest cosine of a hit, or None for the scope's threshold.
        **options: Options of a new channel, such as `max_entries`.
    """

    def __init__(
        self,
        database: Database,
        name: str,
        embedding: Embeddings,
        *,
        scope: Identifier | None = None,
        ttl: float | None = None,
        max_prompt_length: int = DEFAULT_MAX_PROMPT_LENGTH,
        min_score: float | None = None,
        **options: Any,
    ) -> None:
        self._lazy = _LazyChannel(database, name, options)
        self._scope, self._ttl, self._min_score = scope, ttl, min_score
        self._max_prompt_length = max_prompt_length
        # After a miss, `update` needs the embedding that `lookup` has paid for.
        self._embed_text = lru_cache(_CACHED_EMBEDDINGS)(embedding.embed_query)

    def lookup(self, prompt: str, llm_string: str) -> list[Generation] | None:
        text, context = self._split_prompt(prompt, llm_string)
        result = self._lazy.call_method(
            Channel.recall,
            self._embed_text(text),
            min_score=self._min_score,
            scope=self._scope,
            where={"context": context},
        )
        if not result:
            return None
        return list(map(_decode_generation, msgspec.json.decode(result.payloads)))

    def update(self, prompt: str, llm_string: str, return_val: Sequence[Generation]) -> None:
        text, context = self._split_prompt(prompt, llm_string)
        payload = msgspec.json.encode(list(map(_encode_generation, return_val)), enc_hook=str)
        if len(payload) > MAX_PAYLOAD_BYTES:
            return  # raising would lose the answer that the model has just given
        self._lazy.store_rows(
            [self._embed_text(text)],
            payloads=[payload],
            ids=[_hash_items(context, text)],
            ttl=self._ttl,
            scope=self._scope,
            metadata={"context": context},
        )

    def clear(self, **kwargs: Any) -> None:
        """Delete the answers in this cache's scope."""
        _reject_keywords("clear", kwargs)
        where = {"context": {"$exists": True}}
        self._lazy.call_method(Channel.delete, where=where, scope=self._scope)

    def _split_prompt(self, prompt: str, llm_string: str) -> tuple[str, str]:
        """Return the text that is compared by meaning, and a digest of what must be identical."""
        text, history = prompt, None
        with suppress(ValueError, RecursionError):  # a chat model's prompt is its messages as JSON
            match history := msgspec.json.decode(prompt):
                case [*_, {"kwargs": {"type": "human", "content": str(text)} as fields}]:
                    del fields["content"]
        is_long = len(text) > self._max_prompt_length
        return text[: self._max_prompt_length], _hash_items(llm_string, history, text * is_long)


def _hash_items(*items: Any) -> str:
    return hashlib.sha256(msgspec.json.encode(items)).hexdigest()[:32]


def _encode_generation(generation: Generation) -> dict[str, Any]:
    fields = {"generation_info": generation.generation_info}
    if isinstance(generation, ChatGeneration):
        return fields | {"message": message_to_dict(generation.message)}
    return {"text": generation.text, **fields}


def _decode_generation(fields: dict[str, Any]) -> Generation:
    if "message" not in fields:
        return Generation(**fields)
    (message,) = messages_from_dict([fields["message"]])
    return ChatGeneration(message=message, generation_info=fields["generation_info"])
