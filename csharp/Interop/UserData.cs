using System;
using System.Runtime.InteropServices;

namespace Inlay.Interop
{
    /// <summary>An object as the <c>void*</c> that a static callback gets back.</summary>
    internal static class UserData
    {
        public static IntPtr Of(object state) => GCHandle.ToIntPtr(GCHandle.Alloc(state));

        public static T Get<T>(IntPtr user) => (T)GCHandle.FromIntPtr(user).Target;

        /// <summary>Returns 0, as a destroy call does.</summary>
        public static int Free(IntPtr user)
        {
            GCHandle.FromIntPtr(user).Free();
            return 0;
        }
    }
}
