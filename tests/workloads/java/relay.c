/* Cart.relay, which calls back into Java from a native function. */
#include <jni.h>

__attribute__((noinline)) void through_native(JNIEnv *env, jobject cart, jlong unit)
{
    static jmethodID weigh;

    if (!weigh)
        weigh = (*env)->GetMethodID(env, (*env)->GetObjectClass(env, cart), "weigh", "(J)V");
    (*env)->CallVoidMethod(env, cart, weigh, unit);
}

JNIEXPORT void JNICALL Java_shop_Cart_relay(JNIEnv *env, jobject cart, jlong unit)
{
    through_native(env, cart, unit);
}
