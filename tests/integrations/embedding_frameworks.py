"""Prints, as JSON, what LangChain and LlamaIndex give with an Encoder, and then with a SentenceTransformer."""

import asyncio
import json
import pickle
import sys

import inlay

folder, passages = sys.argv[1], json.load(sys.stdin)
query, attempts = passages[2][:-9], []


def forbid_the_network(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname"):
        attempts.append(f"{event} {arguments}")
        raise OSError("this test has no network")


def langchain(kind):
    from langchain_core.vectorstores import InMemoryVectorStore
    from langchain_huggingface import HuggingFaceEmbeddings

    plain = HuggingFaceEmbeddings(model_name=folder)
    tuned = HuggingFaceEmbeddings(
        model_name=folder,
        model_kwargs={"device": "cpu", "truncate_dim": 64, "prompts": {"mine": "mine: "}, "trust_remote_code": True},
        encode_kwargs={"batch_size": 3, "normalize_embeddings": True, "prompt_name": "mine"},
        query_encode_kwargs={"prompt_name": "query", "convert_to_tensor": True},
        show_progress=True,
    )
    assert type(plain._client) is kind and plain.embed_documents([]) == []
    # sentence-transformers would start four processes for the same vectors.
    pooled = HuggingFaceEmbeddings(model_name=folder, multi_process=kind is inlay.Encoder)
    hits = InMemoryVectorStore.from_texts(passages, tuned).similarity_search_with_score(query, k=4)
    return {
        "documents": plain.embed_documents(passages),
        "query": plain.embed_query(query),
        "tuned documents": asyncio.run(tuned.aembed_documents(passages)),
        "tuned query": pickle.loads(pickle.dumps(tuned)).embed_query(query),
        "pool": pooled.embed_documents(passages),
        "hits": [(passages.index(document.page_content), score) for document, score in hits],
    }


def llama_index(kind):
    from llama_index.core import VectorStoreIndex
    from llama_index.core.schema import TextNode
    from llama_index.embeddings.huggingface import HuggingFaceEmbedding

    plain = HuggingFaceEmbedding(folder, device="cpu")
    options = {"query_instruction": "find: ", "text_instruction": "text: ", "max_length": 20, "embed_batch_size": 3}
    tuned = HuggingFaceEmbedding(folder, device="cpu", normalize=False, truncate_dim=64, **options)
    pooled = HuggingFaceEmbedding(folder, device="cpu", parallel_process=kind is inlay.Encoder)
    assert type(plain._model) is kind and plain.max_length == 40 and plain.get_text_embedding_batch([]) == []
    index = VectorStoreIndex([TextNode(text=text) for text in passages], embed_model=tuned, transformations=[])
    hits = index.as_retriever(similarity_top_k=4).retrieve(query)
    return {
        "documents": plain.get_text_embedding_batch(passages),
        "query": plain.get_query_embedding(query),
        "tuned documents": asyncio.run(tuned.aget_text_embedding_batch(passages)),
        "tuned query": pickle.loads(pickle.dumps(tuned)).get_query_embedding(query),
        "pool": pooled.get_text_embedding_batch(passages),
        "hits": [(passages.index(hit.text), hit.score) for hit in hits],
    }


def main():
    sys.addaudithook(forbid_the_network)
    import sentence_transformers

    original = sentence_transformers.SentenceTransformer
    sentence_transformers.SentenceTransformer = inlay.Encoder
    ours = {framework.__name__: framework(inlay.Encoder) for framework in (langchain, llama_index)}
    for module in ("sentence_transformers", "llama_index.embeddings.huggingface.base"):
        sys.modules[module].SentenceTransformer = original
    expected = {framework.__name__: framework(original) for framework in (langchain, llama_index)}
    print(json.dumps({"ours": ours, "expected": expected, "attempts": attempts}))


main()
