using System;
using System.Linq;
using System.Reflection;
using System.Runtime.InteropServices;
using Inlay.Interop;

namespace Host
{
    internal static class Declarations
    {
        /// <summary>Prints each struct's layout as conditions in C.</summary>
        public static void Run()
        {
            Marshal.PrelinkAll(typeof(Native));
            Type[] types = typeof(Native).Assembly.GetTypes();
            bool IsOfAbi(Type type) => type.IsValueType && type.IsPublic && type.Namespace == "Inlay.Interop";
            foreach (Type type in types.Where(IsOfAbi))
            {
                // Only a struct whose managed layout is its native one can be pinned.
                GCHandle.Alloc(Activator.CreateInstance(type), GCHandleType.Pinned).Free();
                Console.WriteLine($"sizeof({type.Name}) == {Marshal.SizeOf(type)}");
                foreach (FieldInfo field in type.GetFields())
                {
                    Console.WriteLine($"offsetof({type.Name}, {field.Name}) == {Marshal.OffsetOf(type, field.Name)}");
                }
            }

            // IL2CPP calls back only static methods that have this attribute.
            MethodInfo[] callbacks = types
                .SelectMany(type => type.GetFields(BindingFlags.Static | BindingFlags.NonPublic))
                .Where(field => field.FieldType.IsDefined(typeof(UnmanagedFunctionPointerAttribute)))
                .Select(field => ((Delegate)field.GetValue(null)!).Method)
                .ToArray();
            Expect.That(callbacks.Length == 6 && callbacks.All(method => method.IsStatic));
            Expect.That(callbacks.All(method =>
                method.CustomAttributes.Any(its => its.AttributeType.Name == "MonoPInvokeCallbackAttribute")));
        }
    }
}
