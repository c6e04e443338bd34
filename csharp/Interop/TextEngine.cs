using System;
using System.Collections.Generic;
using System.Threading;

namespace Inlay.Interop
{
    /// <summary>
    /// What Embedder and Reranker share: a loaded ModernBERT checkpoint, and calls on lists of texts.
    /// </summary>
    internal sealed unsafe class TextEngine : IDisposable
    {
        // Enough to fill a GPU. On the CPU, more only costs memory.
        private const int CpuBatchTokens = 2048, CudaBatchTokens = 32768;
        private readonly object gate = new();
        private readonly InlayHandle engine;
        private readonly IntPtr stream;

        /// <summary><paramref name="check"/> may refuse the checkpoint before its weights are read.</summary>
        public TextEngine(Loading loading, Action<mbert_model_info> check)
        {
            mbert_model_config source;
            Native.mbert_model_config_init(&source, (nuint)sizeof(mbert_model_config));
            source.folder = loading.Path;
            (source.device, source.context) = (loading.Place.Kind, loading.Place.Context);
            source.runtime = loading.Runtime;
            (source.precision, source.max_threads) = (loading.Precision, loading.MaxThreads);
            (source.progress, source.progress_user) = (Watch.Callback, loading.Watch.User);
            source.cancel = loading.Watch.Flag;
            IntPtr model = loading.OwnModel(Native.mbert_model_open(&source), Native.mbert_model_destroy);
            mbert_model_info info;
            Calls.Check(Native.mbert_model_get_info(model, &info, (nuint)sizeof(mbert_model_info)));
            check(Info = info);

            mbert_config config;
            Native.mbert_config_init(&config, (nuint)sizeof(mbert_config));
            (config.model, config.runtime) = (model, loading.Runtime);
            (config.max_threads, config.portable) = (loading.MaxThreads, loading.Portable);
            config.max_tokens = Math.Max(info.max_length, loading.Place.IsCuda ? CudaBatchTokens : CpuBatchTokens);
            nuint size = Calls.Check(Native.mbert_workspace_size(&config));
            loading.LoadWeights(Native.mbert_model_weights_size, Native.mbert_model_load);
            stream = loading.Place.Stream;
            IntPtr created = Native.mbert_create(&config, loading.Place.Allocate(size), size);
            engine = loading.OwnEngine(created, Native.mbert_destroy);
        }

        private delegate int Export(
            IntPtr engine, mbert_text_args* args, float* results, nuint capacity, IntPtr stream);

        public mbert_model_info Info { get; }

        /// <summary>The length of a vector under these options.</summary>
        public int Dimension(EmbedOptions? options)
        {
            int dimension = options?.Dimension ?? Info.dimension, most = Info.max_dimension;
            return dimension >= 1 && dimension <= most
                ? dimension
                : throw new ArgumentOutOfRangeException(
                    nameof(options), dimension, $"Dimension must be from 1 to {most}");
        }

        public int Embed(
            IReadOnlyList<string> texts,
            Span<float> vectors,
            EmbedOptions? options,
            IProgress<double>? progress,
            CancellationToken token)
        {
            using var memory = new HostMemory();
            int count = (texts ?? throw new ArgumentNullException(nameof(texts))).Count;
            mbert_text_args args = Args(memory, count, options);
            args.dimension = options?.Dimension ?? -1;
            args.normalize = options?.Normalize switch { true => 1, false => 0, null => -1 };
            Arguments.CheckLength(vectors.Length, count, Dimension(options), nameof(vectors));
            args.texts = memory.Texts(texts, count, nameof(texts), out args.lengths);
            return Run(Native.mbert_embed, args, vectors, progress, token);
        }

        public int Score(
            string query,
            IReadOnlyList<string> documents,
            Span<float> scores,
            TextOptions? options,
            IProgress<double>? progress,
            CancellationToken token)
        {
            using var memory = new HostMemory();
            int count = (documents ?? throw new ArgumentNullException(nameof(documents))).Count;
            mbert_text_args args = Args(memory, count, options);
            Arguments.CheckLength(scores.Length, count, Info.labels, nameof(scores));
            args.second_texts = memory.Texts(documents, count, nameof(documents), out args.second_lengths);
            args.texts = (byte**)memory.Array<IntPtr>(count);
            args.lengths = memory.Array<ulong>(count);
            new Span<IntPtr>(args.texts, count).Fill((IntPtr)memory.Text(query, nameof(query), out int length));
            new Span<ulong>(args.lengths, count).Fill((ulong)length);
            return Run(Native.mbert_score, args, scores, progress, token);
        }

        public void Dispose() => engine.Dispose();

        private static mbert_text_args Args(HostMemory memory, int count, TextOptions? options)
        {
            mbert_text_args args;
            Native.mbert_text_args_init(&args, (nuint)sizeof(mbert_text_args));
            args.count = count;
            args.prompt = memory.CString(options?.Prompt, nameof(options.Prompt));
            args.prompt_name = memory.CString(options?.PromptName, nameof(options.PromptName));
            args.max_length = Arguments.OrDefault(options?.MaxLength, nameof(options.MaxLength));
            return args;
        }

        /// <summary>Returns how many texts were cut.</summary>
        private int Run(
            Export export,
            mbert_text_args args,
            Span<float> results,
            IProgress<double>? progress,
            CancellationToken token)
        {
            using var watch = new Watch(progress, token);
            long cutCount = 0;
            (args.progress, args.progress_user) = (Watch.Callback, watch.User);
            args.cancel = watch.Flag;
            args.cut_count = &cutCount;
            // Another thread's call may be long, and the token also ends the wait for it.
            while (!Monitor.TryEnter(gate, millisecondsTimeout: 10))
            {
                token.ThrowIfCancellationRequested();
            }
            try
            {
                using InlayHandle.Lease lease = engine.Use();
                fixed (float* start = results)
                {
                    Calls.Check(export(lease.Value, &args, start, (nuint)results.Length, stream));
                }
                return (int)cutCount;
            }
            catch (InlayException error)
            {
                watch.ThrowIfCancelled(error);
                throw;
            }
            finally
            {
                Monitor.Exit(gate);
            }
        }
    }
}
