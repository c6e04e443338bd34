using System;
using System.Linq;
using Inlay;
using static Host.Program;

namespace Host
{
    internal static class AgentScenes
    {
        public const int Count = 5;
        private const int Frames = 4;

        public static float[] Senses(Agents agents, int frame) =>
            Enumerable.Range(frame * Count * agents.InputSize, Count * agents.InputSize)
                .Select(index => (float)Math.Sin(index))
                .ToArray();

        public static float[] Step(Agents agents, int frame)
        {
            var outputs = new float[Count * agents.OutputSize];
            agents.Step(Senses(agents, frame), outputs);
            return outputs;
        }

        public static void Features()
        {
            using var agents = Agents.Load(Model, Program.Device, Count);
            float[][] frames = Enumerable.Range(0, Frames).Select(frame => Step(agents, frame)).ToArray();
            Array.ForEach(frames, Print);
            float[] Row(float[] rows, int agent) =>
                rows.Skip(agent * rows.Length / Count).Take(rows.Length / Count).ToArray();

            // Agent 3 respawns, and agent 1 takes over the past of agent 4.
            agents.ResetAll();
            Expect.Same(Step(agents, 0), frames[0]);
            agents.Reset(3);
            agents.LoadState(1, agents.SaveState(4));
            int[] chosen = { 3, 1 };
            float[] senses = Row(Senses(agents, 0), 3).Concat(Row(Senses(agents, 1), 4)).ToArray();
            var outputs = new float[2 * agents.OutputSize];
            agents.Step(chosen, senses, outputs);
            Print(outputs);

            int[] twice = { 0, 0 }, beyond = { 0, Count };
            Expect.Throws<ArgumentException>(() => agents.Step(twice, senses, outputs), "0 twice");
            Expect.Throws<ArgumentException>(() => agents.Step(beyond, senses, outputs), "from 0 to 4");
            Expect.Throws<ArgumentException>(() => agents.Step(senses, frames[0]), "features has");
            Expect.Throws<ArgumentException>(() => agents.Step(Senses(agents, 0), outputs), "outputs has");
            Expect.Throws<ArgumentException>(() => agents.Step(new int[Count], frames[0]), "pass features");
            Expect.Throws<ArgumentException>(() => agents.Reset(-1), "agent");
            Expect.Throws<InlayException>(() => agents.LoadState(0, new byte[99]));
            Expect.Throws<InlayException>(() => Agents.Load(Model, Program.Device, 0), "max_sequences");
            agents.Step(ReadOnlySpan<int>.Empty, ReadOnlySpan<float>.Empty, Span<float>.Empty);
            Expect.Same(Row(Step(agents, 1), 0), Row(frames[1], 0));

            float[] all = Senses(agents, 0);
            long before = GC.GetAllocatedBytesForCurrentThread();
            for (int frame = 0; frame < 10; frame++)
            {
                agents.Step(all, frames[0]);
                agents.Step(chosen, senses, outputs);
                agents.Reset(2);
            }
            Expect.That(GC.GetAllocatedBytesForCurrentThread() == before);
            // The count does see garbage.
            Expect.That(Step(agents, 0).Length > 0 && GC.GetAllocatedBytesForCurrentThread() > before);
        }

        public static void Tokens()
        {
            using var agents = Agents.Load(Pack.Root, Program.Device, Count, new Pack().Options());
            var logits = new float[Count * agents.OutputSize];
            int[] bad = { 0, 1, 2, 3, agents.VocabularySize };
            for (int frame = 0; frame < Frames; frame++)
            {
                Expect.Throws<ArgumentException>(() => agents.Step(bad, logits), "tokenIds");
                agents.Step(Enumerable.Range(frame * Count, Count).ToArray(), logits);
                Print(logits);
            }
        }
    }
}
