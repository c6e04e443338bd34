using System;

namespace Inlay.Interop
{
    /// <summary>
    /// IL2CPP makes a native entry point for each static method that has an attribute of this name. So the package
    /// needs no reference to Unity's own.
    /// </summary>
    [AttributeUsage(AttributeTargets.Method)]
    internal sealed class MonoPInvokeCallbackAttribute : Attribute
    {
        public MonoPInvokeCallbackAttribute(Type delegateType) => DelegateType = delegateType;

        public Type DelegateType { get; }
    }
}
