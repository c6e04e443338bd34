using System;
using System.Collections.Generic;
using System.Threading;
using Inlay.Interop;

namespace Inlay
{
    /// <summary>Turns texts into vectors with ModernBERT. Threads may share it; their calls take turns.</summary>
    public sealed class Embedder : IDisposable
    {
        private readonly TextEngine engine;

        private Embedder(Loading loading) => engine = new TextEngine(loading, Check);

        /// <summary>The length of a vector, unless a call's options shorten it.</summary>
        public int Dimension => engine.Info.dimension;

        /// <summary>The number of tokens at which texts are cut, unless a call's options say otherwise.</summary>
        public int MaxLength => engine.Info.max_length;

        /// <summary>Loads a Hugging Face or sentence-transformers folder. Progress goes from 0 to 1.</summary>
        public static Embedder Load(
            string path,
            Device device,
            LoadOptions? options = null,
            IProgress<double>? progress = null,
            CancellationToken cancellationToken = default) =>
            Loading.Run(path, device, options, progress, loading => new Embedder(loading), cancellationToken);

        /// <summary>The vector of one text.</summary>
        public float[] Embed(string text, EmbedOptions? options = null, CancellationToken cancellationToken = default)
        {
            var vector = new float[engine.Dimension(options)];
            engine.Embed(new[] { text }, vector, options, null, cancellationToken);
            return vector;
        }

        /// <summary>
        /// Fills <paramref name="vectors"/> with one text's after another. Progress goes from 0 to 1.
        /// </summary>
        /// <returns>How many of the texts were too long, and were cut.</returns>
        public int Embed(
            IReadOnlyList<string> texts,
            Span<float> vectors,
            EmbedOptions? options = null,
            IProgress<double>? progress = null,
            CancellationToken cancellationToken = default) =>
            engine.Embed(texts, vectors, options, progress, cancellationToken);

        /// <summary>Frees the model, at once or as soon as a running call has returned. Later calls throw.</summary>
        public void Dispose() => engine.Dispose();

        private static void Check(mbert_model_info info)
        {
            if (info.dimension == 0)
            {
                throw new InlayException(
                    InlayStatus.InvalidArgument, "the checkpoint gives no vectors; use a Reranker");
            }
        }
    }
}
