using System;
using System.Collections.Generic;
using System.IO;
using System.Linq;
using System.Threading;
using System.Threading.Tasks;
using Inlay;
using static Host.Program;
using static Host.TextScenes;

namespace Host
{
    internal static class CallbackScenes
    {
        public static void Streams()
        {
            float[] expected = EmbedWith(Model, new LoadOptions());
            foreach (Pack pack in new[] { new Pack(), new Pack { CanSeek = false } })
            {
                Expect.Same(EmbedWith(Pack.Root, pack.Options()), expected);
                Expect.That(pack.OpenFiles == 0);
            }
            foreach (string name in new[] { "config.json", "tokenizer.json", "model.safetensors" })
            {
                bool IsOther(string path) => path != $"{Pack.Root}/{name}";
                var cause = new IOException("a bad sector");
                var failing = new Pack { OnRead = path => IsOther(path) ? true : throw cause };
                InlayException error =
                    Expect.Throws<InlayException>(() => EmbedWith(Pack.Root, failing.Options()), name);
                Expect.That(error.Status == InlayStatus.BadFile && error.InnerException == cause);
                Expect.That(failing.OpenFiles == 0);
                var cut = new Pack { OnRead = IsOther };
                error = Expect.Throws<InlayException>(() => EmbedWith(Pack.Root, cut.Options()), name);
                Expect.That(error.InnerException == null && cut.OpenFiles == 0);
            }
            var locked = new LoadOptions { OpenFile = _ => throw new UnauthorizedAccessException("it is locked") };
            Expect.Throws<InlayException>(() => EmbedWith(Pack.Root, locked), "it is locked");
        }

        public static void ProgressAndCancel()
        {
            var seen = new List<double>();
            void ExpectRiseToOne(int reports)
            {
                Expect.That(seen.Count >= reports && seen[0] >= 0 && seen[^1] == 1);
                Expect.Same(seen.OrderBy(share => share), seen);
                seen.Clear();
            }
            using var embedder = Embedder.Load(Model, Program.Device, progress: new Listener(seen.Add));
            ExpectRiseToOne(1);
            string[] many = Enumerable.Repeat(Texts[0], 200).ToArray();
            var vectors = new float[many.Length * embedder.Dimension];
            embedder.Embed(many, vectors, progress: new Listener(seen.Add));
            ExpectRiseToOne(2);

            float[] expected = EmbedAll(embedder);
            using var source = new CancellationTokenSource();
            var cancelling = new Listener(share =>
            {
                seen.Add(share);
                Task.Run(source.Cancel).Wait();
            });
            var cancelled = Expect.Throws<OperationCanceledException>(
                () => embedder.Embed(many, vectors, null, cancelling, source.Token));
            Expect.That(cancelled.CancellationToken == source.Token && seen.Count == 1);
            var throwing = new Listener(_ => throw new TimeoutException("from the listener"));
            Expect.Throws<TimeoutException>(() => embedder.Embed(many, vectors, null, throwing), "from the listener");
            Expect.Throws<TimeoutException>(() => Embedder.Load(Model, Program.Device, null, throwing));
            Expect.Same(EmbedAll(embedder), expected);

            using var duringLoad = new CancellationTokenSource();
            var pack = new Pack
            {
                OnRead = _ =>
                {
                    duringLoad.Cancel();
                    return true;
                },
            };
            Expect.Throws<OperationCanceledException>(
                () => Embedder.Load(Pack.Root, Program.Device, pack.Options(), null, duringLoad.Token));
            Expect.That(pack.OpenFiles == 0);
        }

        public static void ParallelFor()
        {
            float[] expected = EmbedWith(Model, new LoadOptions());
            (int loops, bool isBroken) = (0, false);
            void Loop(int count, Action<int> body)
            {
                loops++;
                Parallel.For(0, isBroken ? 1 : count, body);
                if (isBroken)
                {
                    throw new TimeoutException("from the loop");
                }
            }
            using var embedder = Embedder.Load(Model, Program.Device, new LoadOptions { ParallelFor = Loop });
            Expect.Same(EmbedAll(embedder), expected);
            Expect.That(loops > 0);
            isBroken = true;
            Expect.Throws<TimeoutException>(() => EmbedAll(embedder), "from the loop");
            isBroken = false;
            Expect.Same(EmbedAll(embedder), expected);
        }

        private static float[] EmbedWith(string path, LoadOptions options)
        {
            using var embedder = Embedder.Load(path, Program.Device, options);
            return EmbedAll(embedder);
        }
    }
}
