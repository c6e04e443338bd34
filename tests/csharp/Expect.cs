using System;
using System.Collections.Generic;
using System.Linq;
using System.Runtime.CompilerServices;

namespace Host
{
    internal static class Expect
    {
        public static void That(bool condition, [CallerMemberName] string scene = "", [CallerLineNumber] int line = 0)
        {
            if (!condition)
            {
                Console.Error.WriteLine($"{scene}, line {line}: not as expected");
                Environment.Exit(1);
            }
        }

        public static void Same<T>(
            IEnumerable<T> actual,
            IEnumerable<T> expected,
            [CallerMemberName] string scene = "",
            [CallerLineNumber] int line = 0) =>
            That(actual.SequenceEqual(expected), scene, line);

        /// <summary>Returns the exception, whose message must hold the words.</summary>
        public static T Throws<T>(Action action, string words = "") where T : Exception
        {
            try
            {
                action();
            }
            catch (T exception) when (exception.Message.Contains(words))
            {
                return exception;
            }
            throw new InvalidOperationException($"there was no {typeof(T).Name} with \"{words}\"");
        }
    }
}
