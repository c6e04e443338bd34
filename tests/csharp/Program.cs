// Host SCENE cpu|cuda MODEL [TEXT...]. A scene checks what it can itself, and prints what needs an oracle.
using System;
using System.Collections.Generic;
using System.Globalization;
using System.Linq;
using System.Text;
using Inlay;

namespace Host
{
    internal static class Program
    {
        public static Device Device { get; private set; }

        public static string Model { get; private set; } = "";

        public static string[] Texts { get; private set; } = Array.Empty<string>();

        public static void Print(IEnumerable<float> values) =>
            Console.WriteLine(string.Join(" ", values.Select(one => one.ToString("G9", CultureInfo.InvariantCulture))));

        public static void PrintText(string text) =>
            Console.WriteLine(Convert.ToBase64String(Encoding.UTF8.GetBytes(text)));

        private static void Main(string[] arguments)
        {
            var scenes = new Dictionary<string, Action>
            {
                ["declarations"] = Declarations.Run,
                ["embed"] = TextScenes.Embed,
                ["rank"] = TextScenes.Rank,
                ["bad-texts"] = TextScenes.BadInput,
                ["streams"] = CallbackScenes.Streams,
                ["progress"] = CallbackScenes.ProgressAndCancel,
                ["parallel-for"] = CallbackScenes.ParallelFor,
                ["chat"] = ChatScenes.Chat,
                ["end-chat"] = ChatScenes.Endings,
                ["agents"] = AgentScenes.Features,
                ["token-agents"] = AgentScenes.Tokens,
                ["drop-embedder"] = DroppingScenes.DuringEmbed,
                ["drop-chat"] = DroppingScenes.DuringChat,
                ["drop-agents"] = DroppingScenes.DuringSteps,
            };
            (Device, Model) = (arguments[1] == "cuda" ? Device.Cuda() : Device.Cpu, arguments[2]);
            Texts = arguments.Skip(3).Select(text => Encoding.UTF8.GetString(Convert.FromBase64String(text))).ToArray();
            scenes[arguments[0]]();
            Console.WriteLine("done");
        }
    }
}
