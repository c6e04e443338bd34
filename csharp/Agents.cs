using System;
using System.Threading;
using Inlay.Interop;

namespace Inlay
{
    /// <summary>
    /// A Mamba-3 model with a recurrent state for each of many agents, numbered from 0. Stepping and resetting make no
    /// garbage. Threads may share it; their calls take turns.
    /// </summary>
    public sealed unsafe class Agents : IDisposable
    {
        private readonly object gate = new();
        private readonly InlayHandle engine;
        private readonly Placement place;
        private readonly IntPtr model, states, chosenSlots, inputs, results;
        private readonly m3_model_info info;
        private readonly bool hasHead;
        private readonly bool[] isChosen;

        private Agents(Loading loading, int count)
        {
            m3_model_config source;
            Native.m3_model_config_init(&source, (nuint)sizeof(m3_model_config));
            source.path = loading.Path;
            (source.device, source.context) = (loading.Place.Kind, loading.Place.Context);
            source.runtime = loading.Runtime;
            (source.precision, source.max_threads) = (loading.Precision, loading.MaxThreads);
            (source.progress, source.progress_user) = (Watch.Callback, loading.Watch.User);
            source.cancel = loading.Watch.Flag;
            (model, place) = (loading.OwnModel(Native.m3_model_open(&source), Native.m3_model_destroy), loading.Place);
            m3_model_info facts;
            m3_shape shape;
            Calls.Check(Native.m3_model_get_info(model, &facts, (nuint)sizeof(m3_model_info)));
            Calls.Check(Native.m3_model_get_shape(model, &shape, (nuint)sizeof(m3_shape)));
            (info, hasHead, Count, VocabularySize) = (facts, shape.logits_size > 0, count, shape.vocabulary_size);
            InputSize = VocabularySize > 0 ? 1 : shape.input_size > 0 ? shape.input_size : shape.hidden_size;
            OutputSize = hasHead ? shape.logits_size : shape.hidden_size;

            m3_engine_config config;
            Native.m3_engine_config_init(&config, (nuint)sizeof(m3_engine_config));
            (config.model, config.runtime, config.max_sequences, config.step_only) = (model, loading.Runtime, count, 1);
            (config.max_threads, config.portable) = (loading.MaxThreads, loading.Portable);
            nuint size = Calls.Check(Native.m3_engine_workspace_size(&config));
            loading.LoadWeights(Native.m3_model_weights_size, Native.m3_model_load);
            states = place.Allocate((nuint)count * (nuint)info.slot_size);
            chosenSlots = place.Allocate((nuint)count * sizeof(int));
            inputs = place.Allocate((nuint)count * (nuint)InputSize * sizeof(float));
            results = place.Allocate((nuint)count * (nuint)OutputSize * sizeof(float));
            isChosen = new bool[count];
            IntPtr created = Native.m3_engine_create(&config, place.Allocate(size), size);
            engine = loading.OwnEngine(created, Native.m3_engine_destroy);
            ResetAll();
        }

        /// <summary>How many agents there are.</summary>
        public int Count { get; }

        /// <summary>The features of one agent in one step, or 1 for a model that takes token ids.</summary>
        public int InputSize { get; }

        /// <summary>The logits of one agent, or for a model without a head its last hidden state.</summary>
        public int OutputSize { get; }

        /// <summary>How many token ids there are, or 0 for a model that takes features.</summary>
        public int VocabularySize { get; }

        /// <summary>Loads a Mamba-3 folder or file, for up to 16,384 new agents. Progress goes from 0 to 1.</summary>
        public static Agents Load(
            string path,
            Device device,
            int count,
            LoadOptions? options = null,
            IProgress<double>? progress = null,
            CancellationToken cancellationToken = default) =>
            Loading.Run(path, device, options, progress, loading => new Agents(loading, count), cancellationToken);

        /// <summary>Advances every agent. Both spans have a row for each. On CUDA it waits for the results.</summary>
        public void Step(ReadOnlySpan<float> features, Span<float> outputs) =>
            Step(Count, default, Checked(features, Count), outputs);

        /// <summary>Advances only some agents. The other spans have a row for each of those, in their order.</summary>
        public void Step(ReadOnlySpan<int> agents, ReadOnlySpan<float> features, Span<float> outputs) =>
            Step(agents.Length, agents, Checked(features, agents.Length), outputs);

        /// <summary>Advances every agent of a model that takes token ids.</summary>
        public void Step(ReadOnlySpan<int> tokenIds, Span<float> outputs) =>
            Step(Count, default, Checked(tokenIds, Count), outputs);

        /// <summary>Advances only some agents of a model that takes token ids.</summary>
        public void Step(ReadOnlySpan<int> agents, ReadOnlySpan<int> tokenIds, Span<float> outputs) =>
            Step(agents.Length, agents, Checked(tokenIds, agents.Length), outputs);

        /// <summary>Makes an agent forget everything, as when it respawns.</summary>
        public void Reset(int agent) => Reset(StateOf(agent), 1);

        /// <summary>Makes every agent forget everything.</summary>
        public void ResetAll() => Reset(StateOf(0), Count);

        /// <summary>An agent's state, which any later release loads into the same weights on any device.</summary>
        public byte[] SaveState(int agent)
        {
            var saved = new byte[info.saved_state_size];
            lock (gate)
            {
                using InlayHandle.Lease lease = engine.Use();
                fixed (byte* start = saved)
                {
                    float* state = StateOf(agent);
                    Calls.Check(Native.m3_state_save(model, state, (IntPtr)start, (nuint)saved.Length, place.Stream));
                }
            }
            return saved;
        }

        /// <summary>Gives an agent a saved state. One that is damaged or of other weights changes nothing.</summary>
        public void LoadState(int agent, ReadOnlySpan<byte> saved)
        {
            lock (gate)
            {
                using InlayHandle.Lease lease = engine.Use();
                fixed (byte* start = &saved.First())
                {
                    float* state = StateOf(agent);
                    Calls.Check(Native.m3_state_load(model, state, (IntPtr)start, (nuint)saved.Length, place.Stream));
                }
            }
        }

        /// <summary>Frees the model, at once or as soon as a running call has returned. Later calls throw.</summary>
        public void Dispose() => engine.Dispose();

        private ReadOnlySpan<float> Checked(ReadOnlySpan<float> features, int rows)
        {
            if (VocabularySize > 0)
            {
                throw new ArgumentException("this model takes token ids; pass those as integers", nameof(features));
            }
            Arguments.CheckLength(features.Length, rows, InputSize, nameof(features));
            return features;
        }

        private ReadOnlySpan<int> Checked(ReadOnlySpan<int> tokenIds, int rows)
        {
            if (VocabularySize == 0)
            {
                throw new ArgumentException("this model has no vocabulary; pass features as floats", nameof(tokenIds));
            }
            Arguments.CheckLength(tokenIds.Length, rows, 1, nameof(tokenIds));
            for (int row = 0; row < rows; row++)
            {
                Arguments.CheckIndex(tokenIds.Slice(row).First(), VocabularySize, nameof(tokenIds));
            }
            return tokenIds;
        }

        /// <summary>The kernels would only skip a bad agent, after the others have moved on.</summary>
        private void CheckChosen(ReadOnlySpan<int> agents)
        {
            isChosen.AsSpan().Clear();
            for (int row = 0; row < agents.Length; row++)
            {
                int agent = agents.Slice(row).First();
                Arguments.CheckIndex(agent, Count, nameof(agents));
                if (isChosen[agent])
                {
                    throw new ArgumentException($"agents has {agent} twice; name each only once", nameof(agents));
                }
                isChosen[agent] = true;
            }
        }

        private void Step<T>(int rows, ReadOnlySpan<int> agents, ReadOnlySpan<T> given, Span<float> outputs)
            where T : unmanaged
        {
            Arguments.CheckLength(outputs.Length, rows, OutputSize, nameof(outputs));
            m3_args args;
            Native.m3_args_init(&args, (nuint)sizeof(m3_args));
            (args.sequences, args.tokens, args.slot_count) = (rows, rows, Count);
            args.states = (float*)states;
            args.token_ids = VocabularySize > 0 ? (int*)inputs : null;
            args.features = VocabularySize > 0 ? null : (float*)inputs;
            args.logits = hasHead ? (float*)results : null;
            args.hidden = hasHead ? null : (float*)results;
            lock (gate)
            {
                using InlayHandle.Lease lease = engine.Use();
                if (rows == 0)
                {
                    return;
                }
                if (!agents.IsEmpty)
                {
                    CheckChosen(agents);
                    place.Upload(agents, chosenSlots);
                    args.slots = (int*)chosenSlots;
                }
                place.Upload(given, inputs);
                Calls.Check(Native.m3_step(lease.Value, &args, place.Stream));
                place.Download(results, outputs);
            }
        }

        private float* StateOf(int agent)
        {
            Arguments.CheckIndex(agent, Count, nameof(agent));
            return (float*)((byte*)states + ((ulong)agent * info.slot_size));
        }

        private void Reset(float* first, int count)
        {
            m3_state_args args;
            Native.m3_state_args_init(&args, (nuint)sizeof(m3_state_args));
            args.states = first;
            args.count = count;
            lock (gate)
            {
                using InlayHandle.Lease lease = engine.Use();
                Calls.Check(Native.m3_state_reset(lease.Value, &args, place.Stream));
            }
        }
    }
}
