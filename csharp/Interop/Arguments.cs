using System;

namespace Inlay.Interop
{
    /// <summary>The checks that the library cannot make for us.</summary>
    internal static class Arguments
    {
        /// <summary>The library takes -1 for a default, so a value that is given must not be negative.</summary>
        public static int OrDefault(int? value, string name) => value < 0 ? throw Negative(name, value) : value ?? -1;

        public static float OrDefault(float? value, string name) =>
            value < 0 ? throw Negative(name, value) : value ?? -1;

        public static void CheckIndex(int index, int count, string name)
        {
            if (index < 0 || index >= count)
            {
                throw new ArgumentOutOfRangeException(name, index, $"{name} takes only numbers from 0 to {count - 1}");
            }
        }

        public static void CheckLength(int length, int rows, int width, string name)
        {
            long needed = (long)rows * width;
            if (length != needed)
            {
                throw new ArgumentException(
                    $"{name} has {length} values; pass {needed}, for {rows} rows of {width}", name);
            }
        }

        private static ArgumentOutOfRangeException Negative(string name, object value) =>
            new(name, value, $"{name} must not be negative; leave it null for the default");
    }
}
