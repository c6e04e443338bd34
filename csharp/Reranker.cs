using System;
using System.Collections.Generic;
using System.Linq;
using System.Threading;
using Inlay.Interop;

namespace Inlay
{
    /// <summary>A document's place in a ranking.</summary>
    public readonly struct Hit
    {
        internal Hit(int index, float score) => (Index, Score) = (index, score);

        /// <summary>Where the document stands among those given.</summary>
        public int Index { get; }

        /// <summary>Higher is better.</summary>
        public float Score { get; }
    }

    /// <summary>
    /// Scores documents against a query with ModernBERT. Threads may share it; their calls take turns.
    /// </summary>
    public sealed class Reranker : IDisposable
    {
        private readonly TextEngine engine;

        private Reranker(Loading loading) => engine = new TextEngine(loading, Check);

        /// <summary>How many scores a document gets. Most rerankers give one.</summary>
        public int Labels => engine.Info.labels;

        /// <summary>The number of tokens at which pairs are cut, unless a call's options say otherwise.</summary>
        public int MaxLength => engine.Info.max_length;

        /// <summary>Loads a Hugging Face or sentence-transformers folder. Progress goes from 0 to 1.</summary>
        public static Reranker Load(
            string path,
            Device device,
            LoadOptions? options = null,
            IProgress<double>? progress = null,
            CancellationToken cancellationToken = default) =>
            Loading.Run(path, device, options, progress, loading => new Reranker(loading), cancellationToken);

        /// <summary>
        /// Fills <paramref name="scores"/> with one document's after another. Progress goes from 0 to 1.
        /// </summary>
        /// <returns>How many of the pairs were too long, and were cut.</returns>
        public int Score(
            string query,
            IReadOnlyList<string> documents,
            Span<float> scores,
            TextOptions? options = null,
            IProgress<double>? progress = null,
            CancellationToken cancellationToken = default) =>
            engine.Score(query, documents, scores, options, progress, cancellationToken);

        /// <summary>All the documents, from the best down. Those with equal scores keep their order.</summary>
        public Hit[] Rank(
            string query,
            IReadOnlyList<string> documents,
            TextOptions? options = null,
            IProgress<double>? progress = null,
            CancellationToken cancellationToken = default)
        {
            if (Labels != 1)
            {
                throw new InvalidOperationException(
                    $"the checkpoint has {Labels} labels, but ranking needs one; use Score");
            }
            var scores = new float[documents?.Count ?? throw new ArgumentNullException(nameof(documents))];
            Score(query, documents, scores, options, progress, cancellationToken);
            return scores.Select((score, index) => new Hit(index, score)).OrderByDescending(hit => hit.Score).ToArray();
        }

        /// <summary>Frees the model, at once or as soon as a running call has returned. Later calls throw.</summary>
        public void Dispose() => engine.Dispose();

        private static void Check(mbert_model_info info)
        {
            if (info.labels == 0 || info.classifies_tokens != 0)
            {
                const string Message = "the checkpoint scores no whole texts; load a reranker, or use an Embedder";
                throw new InlayException(InlayStatus.InvalidArgument, Message);
            }
        }
    }
}
