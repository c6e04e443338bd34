using System;
using System.Linq;
using System.Threading;
using System.Threading.Tasks;
using Inlay;
using static Host.Program;

namespace Host
{
    /// <summary>A model's weight file is open for as long as it has not been freed.</summary>
    internal static class DroppingScenes
    {
        public static void DuringEmbed()
        {
            var pack = new Pack();
            var embedder = Embedder.Load(Pack.Root, Program.Device, pack.Options());
            string[] many = Enumerable.Repeat(Texts[0], 200).ToArray();
            float[] expected = new float[many.Length * embedder.Dimension], vectors = new float[expected.Length];
            embedder.Embed(many, expected);
            int reports = 0;
            embedder.Embed(many, vectors, progress: new Listener(_ =>
            {
                OnAnotherThread(embedder.Dispose);
                Collect();
                Expect.That(pack.OpenFiles > 0);
                reports++;
            }));
            Expect.That(reports > 1 && pack.OpenFiles == 0);
            Expect.Same(vectors, expected);
            Expect.Throws<ObjectDisposedException>(() => embedder.Embed("late"));
            embedder.Dispose();

            // A thread's stack is gone with it, so not even a conservative collector finds the model there.
            OnAnotherThread(() =>
            {
                var forgotten = Embedder.Load(Pack.Root, Program.Device, pack.Options());
                forgotten.Embed(many, vectors, progress: new Listener(_ => Collect()));
            });
            Expect.Same(vectors, expected);
            Expect.That(SpinWait.SpinUntil(() => Collect() && pack.OpenFiles == 0, TimeSpan.FromSeconds(20)));
        }

        public static void DuringChat() => DropWhileRepeating(
            pack => LanguageModel.Load(Pack.Root, Program.Device, maxContext: 256, options: pack.Options()),
            model => model.Conversations[0].Chat(ChatScenes.Asking(Texts[0]), ChatScenes.Greedy).ToArray());

        public static void DuringSteps() => DropWhileRepeating(
            pack => Agents.Load(Pack.Root, Program.Device, AgentScenes.Count, pack.Options()),
            agents =>
            {
                agents.ResetAll();
                return AgentScenes.Step(agents, 0);
            });

        /// <summary>Each call must give its usual result, or find the model disposed.</summary>
        private static void DropWhileRepeating<TModel, TItem>(Func<Pack, TModel> load, Func<TModel, TItem[]> work)
            where TModel : IDisposable
        {
            for (int round = 0; round < 10; round++)
            {
                var pack = new Pack();
                TModel model = load(pack);
                TItem[] expected = work(model);
                using var hasBegun = new ManualResetEventSlim();
                Task worker = Task.Run(() => Expect.Throws<ObjectDisposedException>(() =>
                {
                    while (true)
                    {
                        hasBegun.Set();
                        Expect.Same(work(model), expected);
                    }
                }));
                hasBegun.Wait();
                Thread.Sleep(round);
                Expect.That(pack.OpenFiles > 0);
                model.Dispose();
                worker.Wait();
                Expect.That(pack.OpenFiles == 0);
            }
        }

        private static void OnAnotherThread(Action action)
        {
            var thread = new Thread(() => action());
            thread.Start();
            thread.Join();
        }

        private static bool Collect()
        {
            GC.Collect();
            GC.WaitForPendingFinalizers();
            return true;
        }
    }
}
