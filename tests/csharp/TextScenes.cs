using System;
using System.Linq;
using System.Threading.Tasks;
using Inlay;
using static Host.Program;

namespace Host
{
    internal static class TextScenes
    {
        public static float[] EmbedAll(Embedder embedder, IProgress<double>? progress = null)
        {
            var vectors = new float[Texts.Length * embedder.Dimension];
            embedder.Embed(Texts, vectors, progress: progress);
            return vectors;
        }

        public static void Embed()
        {
            using var embedder = Embedder.Load(Model, Program.Device);
            float[] vectors = EmbedAll(embedder);
            Print(vectors);
            Print(embedder.Embed(Texts[0]));
            var options = new EmbedOptions { Prompt = "Größe: ", MaxLength = 16, Normalize = true, Dimension = 8 };
            var shortened = new float[Texts.Length * 8];
            int cut = embedder.Embed(Texts, shortened, options);
            Print(shortened);
            Console.WriteLine(cut);
            Expect.That(embedder.Embed(Array.Empty<string>(), Span<float>.Empty) == 0);
            Parallel.For(0, 4, _ => Expect.Same(EmbedAll(embedder), vectors));
        }

        public static void Rank()
        {
            using var reranker = Reranker.Load(Model, Program.Device);
            Hit[] hits = reranker.Rank(Texts[0], Texts.Skip(1).ToArray());
            Print(hits.Select(hit => (float)hit.Index));
            Print(hits.Select(hit => hit.Score));
            Expect.That(reranker.Rank("", Array.Empty<string>()).Length == 0);
        }

        public static void BadInput()
        {
            InlayException missing =
                Expect.Throws<InlayException>(() => Embedder.Load("nowhere/東京", Program.Device), "東京");
            Expect.That(missing.Status == InlayStatus.BadFile);
            Expect.Throws<ArgumentException>(() => Embedder.Load(Model + "\0x", Program.Device), "NUL");
            Expect.Throws<InlayException>(() => Embedder.Load(Model, default), "device");
            Expect.Throws<InlayException>(() => Reranker.Load(Model, Program.Device), "use an Embedder");

            using var embedder = Embedder.Load(Model, Program.Device);
            float[] before = EmbedAll(embedder), two = new float[2 * embedder.Dimension];
            Expect.Throws<ArgumentException>(() => embedder.Embed(Texts, new float[3]), "vectors has 3 values");
            Expect.Throws<ArgumentNullException>(() => embedder.Embed(new[] { "a", null! }, two), "texts[1]");
            Expect.Throws<ArgumentException>(() => embedder.Embed(new[] { "a", "🙂"[..1] }, two), "texts[1]");
            Expect.Throws<ArgumentException>(
                () => embedder.Embed("a", new EmbedOptions { Dimension = 0 }), "Dimension");
            Expect.Throws<ArgumentException>(
                () => embedder.Embed("a", new EmbedOptions { MaxLength = -1 }), "MaxLength");
            var unknown = new EmbedOptions { PromptName = "poem" };
            InlayException refusal = Expect.Throws<InlayException>(() => embedder.Embed("a", unknown), "poem");
            Expect.That(refusal.Status == InlayStatus.InvalidArgument);
            Expect.Same(EmbedAll(embedder), before);
            Expect.That(Inlay.Device.Diagnose().Contains("cache", StringComparison.OrdinalIgnoreCase));
        }
    }
}
