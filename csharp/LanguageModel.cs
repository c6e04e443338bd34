using System;
using System.Collections.Generic;
using System.Linq;
using System.Threading;
using Inlay.Interop;

namespace Inlay
{
    /// <summary>
    /// A language model with a fixed number of conversations, whose replies are drawn together. Threads may share it;
    /// their calls take turns.
    /// </summary>
    public sealed unsafe class LanguageModel : IDisposable
    {
        private const int UsualContext = 8192;
        // Enough to fill a GPU, and the CPU's cores.
        private const int CudaStepTokens = 2048, CpuStepTokens = 256;
        // A token is noticed between steps, which on the CPU must therefore be short.
        private const int CpuStreamingTokens = 32;

        private LanguageModel(Loading loading, int conversations, int? maxContext)
        {
            lm_model_config source;
            Native.lm_model_config_init(&source, (nuint)sizeof(lm_model_config));
            source.folder = loading.Path;
            (source.device, source.context) = (loading.Place.Kind, loading.Place.Context);
            source.runtime = loading.Runtime;
            (source.precision, source.max_threads) = (loading.Precision, loading.MaxThreads);
            (source.progress, source.progress_user) = (Watch.Callback, loading.Watch.User);
            source.cancel = loading.Watch.Flag;
            IntPtr model = loading.OwnModel(Native.lm_model_open(&source), Native.lm_model_destroy);
            lm_model_info info;
            Calls.Check(Native.lm_model_get_info(model, &info, (nuint)sizeof(lm_model_info)));
            (Place, HasChatTemplate) = (loading.Place, info.has_chat_template != 0);
            int context = Arguments.OrDefault(maxContext, nameof(maxContext));
            MaxContext = context < 0 ? Math.Min(info.max_positions, UsualContext) : context;

            lm_config config;
            Native.lm_config_init(&config, (nuint)sizeof(lm_config));
            (config.model, config.runtime) = (model, loading.Runtime);
            (config.max_threads, config.portable) = (loading.MaxThreads, loading.Portable);
            (config.max_sequences, config.max_context) = (conversations, MaxContext);
            config.max_tokens = Math.Max(conversations, Place.IsCuda ? CudaStepTokens : CpuStepTokens);
            nuint size = Calls.Check(Native.lm_chat_memory_size(&config));
            loading.LoadWeights(Native.lm_model_weights_size, Native.lm_model_load);
            IEnumerable<int> numbers = Enumerable.Range(0, conversations);
            Conversations = numbers.Select(number => new Conversation(this, number)).ToArray();
            IntPtr created = Native.lm_chat_create(&config, Place.Allocate(size), size);
            Chat = loading.OwnEngine(created, Native.lm_chat_destroy);
        }

        /// <summary>One for each character, or for each thread that streams.</summary>
        public IReadOnlyList<Conversation> Conversations { get; }

        /// <summary>The most tokens in a prompt and its reply.</summary>
        public int MaxContext { get; }

        /// <summary>Without one, it only continues plain text.</summary>
        public bool HasChatTemplate { get; }

        /// <summary>Is held during each call on <see cref="Chat"/>.</summary>
        internal object Gate { get; } = new();

        internal InlayHandle Chat { get; }

        internal Placement Place { get; }

        internal int StreamingBudget => Place.IsCuda ? CudaStepTokens : CpuStreamingTokens;

        /// <summary>Loads a Hugging Face folder or a GGUF file.</summary>
        /// <param name="path">The folder or the file.</param>
        /// <param name="device">Where it runs.</param>
        /// <param name="conversations">Up to 4,096. Each takes memory for <paramref name="maxContext"/> tokens.</param>
        /// <param name="maxContext">By default 8,192, or the checkpoint's limit.</param>
        /// <param name="options">Its precision, threads and files.</param>
        /// <param name="progress">Goes from 0 to 1.</param>
        /// <param name="cancellationToken">Stops the load.</param>
        public static LanguageModel Load(
            string path,
            Device device,
            int conversations = 1,
            int? maxContext = null,
            LoadOptions? options = null,
            IProgress<double>? progress = null,
            CancellationToken cancellationToken = default)
        {
            LanguageModel Create(Loading loading) => new(loading, conversations, maxContext);
            return Loading.Run(path, device, options, progress, Create, cancellationToken);
        }

        /// <summary>
        /// For a frame loop: gives each reply a token, and reads prompts with the rest of <paramref name="budget"/>
        /// tokens. On CUDA it only enqueues.
        /// </summary>
        /// <returns>
        /// How many tokens it took: 0 if there is nothing to do, or the step before is still running.
        /// </returns>
        public int Step(int budget)
        {
            lock (Gate)
            {
                using InlayHandle.Lease chat = Chat.Use();
                return (int)Calls.Check(Native.lm_chat_step(chat.Value, budget, Place.Stream));
            }
        }

        /// <summary>Frees the model, at once or as soon as a running call has returned. Later calls throw.</summary>
        public void Dispose() => Chat.Dispose();
    }
}
